"""Runs AOTInductor's units as they are written, without compiling them. A compile takes ten seconds for each kind."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from pipeline.engines.aoti import compiling, runner
from pipeline.engines.aoti.plan import program_file

_FUNCTIONS = {}
_MARK = b"eager "


def _keep(compiler, name, digest, function, inputs, shapes, weights):
    count = len(inputs)
    _FUNCTIONS[digest] = lambda tensors: [function(tensors[:count], tensors[count:])]
    path = compiler.output / program_file(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(_MARK + digest.encode())


def _load(path, compiled=runner._load):
    content = path.read_bytes()
    if not content.startswith(_MARK):
        return compiled(path)
    return SimpleNamespace(run=_FUNCTIONS[content.removeprefix(_MARK).decode()])


@contextmanager
def building():
    """The engines that are built meanwhile open in this process alone."""
    runner._load = _load
    with patch.object(compiling.Compiler, "_compile", _keep):
        yield
