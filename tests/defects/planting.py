"""Plants a defect as a programmer would make it: by a small edit to one of our functions."""

import inspect
import pkgutil
import textwrap
from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True)
class Defect:
    name: str
    build: str  # one of `test_defects.BUILDS`
    stage: str  # the first one that it affects
    function: str  # `module:name`, below `pipeline`
    edit: tuple[str, str]  # old and new source
    check: str  # the start of the name of a check that must fail
    blame: str = "engine"

    def plant(self, monkeypatch):
        """The function keeps its identity, so every module that has imported it gets the defect too."""
        function = inspect.unwrap(pkgutil.resolve_name(f"pipeline.{self.function}"))
        source = textwrap.dedent(inspect.getsource(function))
        old, new = self.edit
        assert source.count(old) == 1, f"{self.function} has changed; plant this defect anew"
        # Inside a class, so that `super()` compiles as it did.
        edited = f"class Owner:\n{textwrap.indent(source.replace(old, new), '    ')}"
        code = _inner(_inner(compile(edited, self.function, "exec"), "Owner"), function.__name__)
        monkeypatch.setattr(function, "__code__", code)


def _inner(code, name):
    return next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)
