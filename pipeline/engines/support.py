"""The support tables of docs/engines.md. `python -m pipeline.engines.support` prints them."""

from pipeline.engines.base import Capabilities
from pipeline.engines.registry import ENGINES, engine
from pipeline.models.family import model_types
from pipeline.models.features import Feature

# The families that have passed the gate with real weights. All are tested on tiny seeded models.
_REAL_WEIGHTS = {
    "openvino": ("llama", "gpt2", "granitemoe"),
    "llama_cpp": ("llama", "gpt2", "granitemoe"),
    "aoti": ("llama", "gpt2"),
}
_NEVER_RUN = ("tensorrt_llm",)  # written from its source, and tested on a stand-in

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
    families = [
        [f"`{family}`", *(_evidence(name, family) for name in ENGINES)] for family in model_types() if family != "glm"
    ]
    settings = [[label, *(_cell(capabilities, field) for capabilities in declared)] for label, field in _ROWS.items()]
    features = [[feature.value, *(_builds(capabilities, feature) for capabilities in declared)] for feature in Feature]
    return "\n\n".join([_table("Family", families), _table("Setting", settings), _table("A model with", features)])


def _evidence(name: str, family: str) -> str:
    taken = engine(name).capabilities.families
    if taken is not None and family not in taken:
        return "no"
    if name in _NEVER_RUN:
        return "not run"
    return "**real weights**" if family in _REAL_WEIGHTS.get(name, ()) else "tiny"


def _table(corner: str, rows: list[list[str]]) -> str:
    header = [corner, *(f"`{name}`" for name in ENGINES)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _builds(capabilities: Capabilities, feature: Feature) -> str:
    if feature not in capabilities.features:
        return "no"
    if capabilities.families is None:
        return "yes"
    having = [family for family, built in capabilities.families.items() if feature in built]
    lacking = [family for family in capabilities.families if family not in having]
    return ", ".join(having) if len(having) <= len(lacking) else f"all but {', '.join(lacking)}"


def _cell(capabilities: Capabilities, field: str) -> str:
    value = getattr(capabilities, field)
    return ("yes" if value else "no") if isinstance(value, bool) else ", ".join(map(str, value))


if __name__ == "__main__":
    print(support_table())
