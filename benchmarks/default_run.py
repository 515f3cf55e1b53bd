"""The time and the KL of the default run, beside those of another revision, in alternating rounds.

    python benchmarks/default_run.py REVISION [OVERRIDE ...] [--rounds 3]

Each round starts from an empty DVC cache and downloads the model. Both sides use this environment's libraries.
With overrides, such as another model, the run is a `dvc exp run`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from scratch import ROOT, timed

from pipeline.files import read_json


def seconds(revision: str, overrides: list[str]) -> float:
    command = ["exp", "run", *(f"--set-param={override}" for override in overrides)] if overrides else ["repro"]
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch, "project")
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", "--detach", revision], cwd=clone, check=True)
        cost = timed([sys.executable, "-m", "dvc", *command], clone, HF_HOME=f"{scratch}/hub")
        kl = read_json(clone / "artifacts/metrics/quality.json")["total"]["kl"]
    print(f"{revision}: {cost.seconds:.1f} s, KL {kl:.4g}", flush=True)
    return cost.seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ratios = []
    for _ in range(arguments.rounds):
        theirs = seconds(arguments.revision, arguments.overrides)
        ratios.append(seconds("HEAD", arguments.overrides) / theirs)
    print(f"median ratio {median(ratios):.2f}")
