"""The support table of docs/engines.md. `python -m pipeline.engines.support` prints it."""

from pipeline.engines.base import Capabilities
from pipeline.engines.registry import ENGINES, engine

_ROWS = {
    "Families": "families",
    "Other transformers decoders": "other_families",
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
    rows = [["", *(f"`{name}`" for name in ENGINES)], ["---"] * (1 + len(ENGINES))]
    rows += [[label, *(_cell(takes, field) for takes in declared)] for label, field in _ROWS.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(takes: Capabilities, field: str) -> str:
    value = getattr(takes, field)
    return ("yes" if value else "no") if isinstance(value, bool) else ", ".join(map(str, value))


if __name__ == "__main__":
    print(support_table())
