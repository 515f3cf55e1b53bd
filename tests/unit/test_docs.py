"""The manual stays in step with the code."""

import re

import yaml

from pipeline.cli.main import COMMANDS
from pipeline.engines.llama_cpp.tolerances import GGUF_LOSSES
from pipeline.engines.support import support_table
from pipeline.formats import PRESETS
from pipeline.planning.nesting import flatten
from pipeline.planning.presets import DEFAULTS
from tests.support.project import ROOT


def test_the_support_table_is_current():
    assert support_table() in (ROOT / "docs/engines.md").read_text(), "run `python -m pipeline.engines.support`"


def test_the_table_of_limits_is_current():
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|$", (ROOT / "docs/evaluation.md").read_text(), re.M)
    presets = {name: (preset.max_kl, preset.min_top1) for name, preset in PRESETS.items() if name != "none"}
    assert {name: (float(kl), float(top1)) for name, kl, top1 in rows} == presets | GGUF_LOSSES


def test_the_configuration_page_has_a_row_for_every_key():
    """A row starts with its keys in full."""
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    documented = set(re.findall(r"`([\w.]+)`", " ".join(rows)))
    assert {".".join(key) for key in flatten(yaml.safe_load(DEFAULTS.read_text()))} - documented == set()


def test_the_commands_page_names_every_command():
    page = (ROOT / "docs/commands.md").read_text()
    assert [name for name in COMMANDS if f"enginesmith {name}" not in page] == []


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for name, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                anchor
            )
