"""Stands in for Open MPI's `mpirun`: rank 0 gets stdin, and one rank's failure ends them all."""

import argparse
import os
import subprocess
import sys
import tempfile

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--allow-run-as-root", action="store_true")
parser.add_argument("-n", type=int, required=True)
parser.add_argument("command", nargs=argparse.REMAINDER)
given = parser.parse_args()
with tempfile.TemporaryDirectory() as meeting:
    world = {"OMPI_COMM_WORLD_SIZE": str(given.n), "STANDIN_MEETING": meeting}
    ranks = [
        subprocess.Popen(
            given.command,
            stdin=subprocess.DEVNULL if rank else None,
            env=os.environ | world | {"OMPI_COMM_WORLD_RANK": str(rank)},
        )
        for rank in range(given.n)
    ]
    failed = any(os.wait()[1] for _ in ranks)
    for rank in ranks:
        rank.kill()
sys.exit(int(failed))
