"""The support tables of docs/engines.md. `python -m pipeline.engines.support` prints them."""

from pipeline.engines.base import Capabilities
from pipeline.engines.registry import ENGINES, engine
from pipeline.models.features import Feature

_ROWS = {
    "`quantize`": "formats",
    "`quantize.head`": "heads",
    "`quantize.kv_cache`": "kv_caches",
    "`quantize.group_size`, as `auto` tries them": "group_sizes",
    "`engine.dtype`": "dtypes",
    "Beams": "beams",
    "LoRA at run time": "runtime_lora",
    "Eviction with attention sinks": "attention_sinks",
    "Prompt tables": "prompt_table",
}


def support_table() -> str:
    declared = [engine(name).capabilities for name in ENGINES]
    settings = [
        ["Families", *(", ".join(capabilities.families or ["any, by its features"]) for capabilities in declared)]
    ]
    settings += [[label, *(_cell(capabilities, field) for capabilities in declared)] for label, field in _ROWS.items()]
    features = [[feature.value, *(_builds(capabilities, feature) for capabilities in declared)] for feature in Feature]
    return f"{_table('', settings)}\n\n{_table('A model with', features)}"


def _table(corner: str, rows: list[list[str]]) -> str:
    header = [corner, *(f"`{name}`" for name in ENGINES)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _builds(capabilities: Capabilities, feature: Feature) -> str:
    if feature not in capabilities.features:
        return "no"
    if capabilities.families is None:
        return "yes"
    return ", ".join(family for family, built in capabilities.families.items() if feature in built)


def _cell(capabilities: Capabilities, field: str) -> str:
    value = getattr(capabilities, field)
    return ("yes" if value else "no") if isinstance(value, bool) else ", ".join(map(str, value))


if __name__ == "__main__":
    print(support_table())
