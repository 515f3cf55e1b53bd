import shutil
import subprocess
import sys

import psutil

from pipeline.engines.opening import open_engine
from pipeline.memory import release_memory

CLOSE_IN_ORDER = """
import gc, pathlib, signal, sys
from pipeline.engines.opening import open_engine
first, second = (open_engine(pathlib.Path(sys.argv[1])) for _ in range(2))
first.close()
second.close()
gc.collect()
"""
EXPORT = """
import gc, pathlib, signal, sys
from pipeline.engines.opening import open_engine
from pipeline.engines.openvino.engine import ENGINE
from pipeline.manifest import read_manifest
folder = pathlib.Path(sys.argv[1])
ENGINE.export(folder, read_manifest(folder))
open_engine(folder, verify=False).close()
ENGINE.export(folder, read_manifest(folder))
gc.collect()
"""
SIGNAL = """
signal.signal(signal.SIGALRM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGALRM)
"""


def test_a_signal_is_handled_after_two_engines_were_closed_in_the_order_of_their_opening(zoo):
    folder, _ = zoo.build("openvino", zoo.model())
    assert subprocess.check_output([sys.executable, "-c", CLOSE_IN_ORDER + SIGNAL, folder], text=True) == "handled\n"


def test_a_signal_is_handled_after_the_tokenizer_was_converted_for_an_export(zoo, tmp_path):
    folder = shutil.copytree(zoo.build("openvino", zoo.model())[0], tmp_path / "export")
    assert subprocess.check_output([sys.executable, "-c", EXPORT + SIGNAL, folder], text=True) == "handled\n"


def test_memory_is_level_over_prompts_of_ever_new_lengths(zoo):
    folder, _ = zoo.build("openvino", zoo.model(), dtype="auto")
    with open_engine(folder) as runner:
        resident = []
        for totals in (range(380, 200, -1), range(200, 20, -1)):  # the longest first, for which the buffers grow
            for total in totals:
                runner.stepper.start(3)
                runner.stepper.extend([[5] * ((total + row) // 3) for row in range(3)])
            release_memory()
            resident.append(psutil.Process().memory_info().rss)
    assert resident[1] - resident[0] < 10e6
