"""A project in which `configure` runs in this process."""

from pathlib import Path

import pytest
import yaml

from pipeline.errors import EnginesmithError
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.stages import configure
from tests.support.project import Project


class Configured(Project):
    def run_configure(self):
        """The stages whose spec changed."""
        specs = self.root / "artifacts/specs"
        before = {path.stem: path.read_text() for path in specs.glob("*.json")}
        configure.run()
        changed = {path.stem for path in specs.glob("*.json") if path.read_text() != before.get(path.stem)}
        return changed - {"overrides", "revisions", "resources"}

    def experiment(self, *overrides):
        """What `dvc exp run -S` does before and in the stage."""
        self.write("params.yaml", dump_yaml(compose_params(Path("conf"), list(overrides))[0]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DVC_EXP_NAME", "trial")
            return self.run_configure()

    @property
    def params(self):
        return yaml.safe_load(self.read("params.yaml"))

    def refusal(self):
        with pytest.raises(EnginesmithError) as caught:
            configure.run()
        return str(caught.value)

    def warnings(self):
        """Those that the verdict will repeat."""
        configure.run()
        return "\n".join(self.json("artifacts/specs/report.json")["warnings"])
