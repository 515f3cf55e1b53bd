"""What the OpenVINO engine takes."""

from typing import Literal

from pipeline.config import Auto, EngineOptions, Natural
from pipeline.engines.base import STRICT_KL, Capabilities, Engine, Target
from pipeline.errors import ConfigError
from pipeline.models.families import FAMILIES


class Options(EngineOptions):
    kv_cache_precision: Literal["f32", "f16", "u8"] | Auto
    activation_group_size: Natural

    def properties(self) -> dict[str, str]:
        """OpenVINO's own defaults for these differ from one CPU to the next, so all three are always set."""
        cache = "f32" if self.strict else "f16"
        return {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": cache if self.kv_cache_precision == "auto" else self.kv_cache_precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(self.activation_group_size),
        }


class OpenVino(Engine[Options]):
    name = "openvino"
    title = "OpenVINO"
    options = Options
    capabilities = Capabilities(
        families=FAMILIES,
        formats=("none", "int8", "int4", "int4_awq"),
        heads=("none", "int8", "int4"),
        dtypes=("float32", "float16"),
        runtime_lora=True,
        attention_sinks=True,
    )
    libraries = ("openvino",)
    install = "pip install openvino"

    def check(self, target: Target[Options]) -> None:
        options = target.options
        lossy = options.kv_cache_precision not in ("auto", "f32") or options.activation_group_size
        if options.strict and lossy:
            raise ConfigError(
                "engine.dtype=float32 is strict precision, but engine.kv_cache_precision or "
                "engine.activation_group_size asks for a lossy shortcut.",
                "Leave them at their defaults, or set engine.dtype=auto.",
            )

    def max_engine_kl(self, target: Target[Options]) -> float:
        if target.options.strict:
            return STRICT_KL
        properties = target.options.properties()
        rounds = properties["KV_CACHE_PRECISION"] == "u8" or properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] != "0"
        return 0.01 if rounds else 0.001


ENGINE = OpenVino()
