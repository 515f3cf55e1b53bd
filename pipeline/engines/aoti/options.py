"""What the AOTInductor engine takes."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from pipeline import machine
from pipeline.config import Device, Dtype, EngineOptions
from pipeline.engines.aoti.tolerances import default_engine_kl
from pipeline.engines.base import Capabilities, Engine, Lack, Target
from pipeline.errors import UnsupportedError
from pipeline.models.architecture import Architecture
from pipeline.models.families import FAMILIES

MOST_ROWS = 512
_OLDEST_SM, _OLDEST_FP8_SM = 80, 89
# Fields of undescribed families that mean experts, latent attention or a recurrent state.
_FOREIGN_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank", "mamba_d_state")


class Options(EngineOptions):
    device: Device

    @property
    def resolved_device(self) -> str:
        return machine.torch_device(self.device, "engine.device")

    def compute_type(self, model_config: dict[str, Any]) -> Dtype:
        if self.dtype != "auto":
            return self.dtype
        if self.resolved_device == "cpu":
            return "float32"
        return "float16" if (model_config.get("dtype") or model_config.get("torch_dtype")) == "float16" else "bfloat16"


def require_compiler() -> None:
    """Only a build needs one, so this is not among the engine's lacks, which would also refuse to open it."""
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise UnsupportedError(
            f"engine=aoti compiles C++, but {compiler} is not on the PATH.",
            "Install g++ (apt-get install g++), or name a compiler in CXX.",
        )


class Aoti(Engine[Options]):
    name = "aoti"
    title = "AOTInductor"
    options = Options
    capabilities = Capabilities(
        families=FAMILIES,
        other_families=True,
        formats=("none", "int8", "int4", "int4_awq", "fp8"),
        heads=("none", "int8", "int4", "fp8"),
        kv_caches=("none", "fp8"),
        dtypes=("float32", "float16", "bfloat16"),
        runtime_lora=True,
        attention_sinks=True,
        prompt_table=True,
    )
    libraries = ("torch",)
    install = "pip install torch"

    def lacks(self, options: Options) -> list[Lack]:
        try:
            self.device(options)
        except UnsupportedError as error:
            return [Lack(error.problem, error.remedy)]
        return super().lacks(options)

    def check(self, target: Target[Options]) -> None:
        require_compiler()
        if (rows := target.limits.max_batch_size * target.limits.max_beam_width) > MOST_ROWS:
            raise UnsupportedError(
                f"engine.max_batch_size x engine.max_beam_width is {rows}; engine=aoti takes {MOST_ROWS}.", "Lower one."
            )
        if self.device(target.options) == "cuda":
            _check_gpu(target)
        if not isinstance(target.model, Architecture):
            _check_undescribed(target)

    def device(self, options: Options) -> str:
        return options.resolved_device

    def toolchain(self, options: Options) -> dict[str, str]:
        return machine.versions("torch", "transformers", *["triton"] * (self.device(options) == "cuda"))

    def portable(self, options: Options) -> bool:
        return False

    def precision_tags(self, options: Mapping[str, Any], platform: Mapping[str, str]) -> list[str]:
        """`engine.dtype=auto` is float32 on a CPU, and 16 bits on a GPU."""
        return ["16bit"] if options.get("dtype") == "auto" and platform.get("device") == "cuda" else []

    def max_engine_kl(self, target: Target[Options]) -> float:
        return default_engine_kl(target)


def _check_gpu(target: Target[Options]) -> None:
    gpu, recipe = machine.gpus()[0], target.recipe
    if gpu.sm < _OLDEST_SM:
        raise UnsupportedError(
            f"engine=aoti needs a GPU of sm_{_OLDEST_SM} or later; {gpu.name} is sm_{gpu.sm}.", "Set engine.device=cpu."
        )
    if "fp8" in (recipe.format, recipe.kv_cache, recipe.head) and gpu.sm < _OLDEST_FP8_SM:
        raise UnsupportedError(
            f"FP8 needs a GPU of sm_{_OLDEST_FP8_SM} or later; {gpu.name} is sm_{gpu.sm}.",
            "Use quantize=int8 with quantize.kv_cache=none.",
        )


def _check_undescribed(target: Target[Options]) -> None:
    config, family = target.model_config, target.model.family
    foreign = [f"{key}={config[key]!r}" for key in _FOREIGN_FIELDS if config.get(key)]
    kinds = set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
    if foreign := foreign + [f"layer_types with {kind!r}" for kind in sorted(kinds)]:
        raise UnsupportedError(
            f"config.json: {foreign[0]} is not supported for {family} models.",
            "engine=aoti takes dense decoders whose only state is a KV cache.",
        )
    if target.runtime_adapters:
        raise UnsupportedError(f"Run-time LoRA needs a described family, not {family}.", "Set lora.mode=merged.")


ENGINE = Aoti()
