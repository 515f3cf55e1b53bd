"""An unchanged `dvc repro` of a built project, beside DVC's own time for its stages, in alternating rounds.

python benchmarks/unchanged_run.py PROJECT
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scratch import empty_pipeline, timed

ROUNDS = 5

if __name__ == "__main__":
    project = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        empty = empty_pipeline(project, Path(folder))
        repro = [sys.executable, "-m", "dvc", "--cd", project, "repro"]
        ours, theirs = np.median([(timed(repro, empty.root).seconds, empty.repro()) for _ in range(ROUNDS)], axis=0)
    print(f"unchanged run: {ours:.2f} s, an empty DVC pipeline {theirs:.2f} s, ratio {ours / theirs:.2f}")
