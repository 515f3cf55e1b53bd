"""The time of the default run, beside that of another revision, in alternating rounds.

    python benchmarks/default_run.py REVISION [--rounds 3]

Each round starts from an empty DVC cache and downloads the model. Both sides use this environment's libraries.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from scratch import ROOT, timed


def seconds(revision: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch, "project")
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", "--detach", revision], cwd=clone, check=True)
        return timed([sys.executable, "-m", "dvc", "repro"], clone, HF_HOME=f"{scratch}/hub").seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ratios = []
    for _ in range(arguments.rounds):
        theirs = seconds(arguments.revision)
        ours = seconds("HEAD")
        ratios.append(ours / theirs)
        print(f"HEAD {ours:.1f} s, {arguments.revision} {theirs:.1f} s, ratio {ratios[-1]:.2f}", flush=True)
    print(f"median ratio {median(ratios):.2f}")
