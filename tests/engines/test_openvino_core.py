import subprocess
import sys

CLOSE_IN_ORDER = """
import gc, pathlib, signal, sys
from pipeline.engines.opening import open_engine
first, second = (open_engine(pathlib.Path(sys.argv[1])) for _ in range(2))
first.close()
second.close()
gc.collect()
signal.signal(signal.SIGALRM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGALRM)
"""


def test_a_signal_is_handled_after_two_engines_were_closed_in_the_order_of_their_opening(zoo):
    folder, _ = zoo.build("openvino", zoo.model())
    assert subprocess.check_output([sys.executable, "-c", CLOSE_IN_ORDER, folder], text=True) == "handled\n"
