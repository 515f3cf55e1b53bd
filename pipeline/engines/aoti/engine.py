"""What the AOTInductor engine takes."""

import os
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline import machine
from pipeline.budget import Packaging
from pipeline.engines.base import Capabilities, Engine, Footprint, Missing, Target
from pipeline.engines.options import EngineOptions
from pipeline.errors import UnsupportedError
from pipeline.formats import FLOAT, FP8, INT4, INT8
from pipeline.limits import Limits
from pipeline.models.decoder import Model
from pipeline.models.features import DESCRIBED, Feature
from pipeline.records import Device, Dtype

if TYPE_CHECKING:
    from pipeline.engines.jobs import BuildJob, OpenJob
    from pipeline.runtime.runner import Runner

MOST_ROWS = 512
_PROGRAM_BYTES = 4_000_000
_OLDEST_SM = 80
_OLDEST_FP8_SM = 89


class Options(EngineOptions):
    device: Device

    @property
    def resolved_device(self) -> str:
        return machine.torch_device(self.device, "engine.device")

    def compute_type(self, model: Model) -> Dtype:
        if self.dtype != "auto":
            return self.dtype
        if self.resolved_device == "cpu":
            return "float32"
        return "float16" if model.dtype == "float16" else "bfloat16"


def require_compiler() -> None:
    """Only a build needs one, so this is not part of `missing`, which would also refuse to open it."""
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
        features=DESCRIBED | {Feature.OPAQUE},
        schemes=(FLOAT, INT8, INT4, FP8),
        heads=("none", "int8", "int4", "fp8"),
        kv_caches=("none", "fp8"),
        dtypes=("float32", "float16", "bfloat16"),
        runtime_lora=True,
        attention_sinks=True,
        prompt_table=True,
    )
    libraries = ("torch",)

    def missing(self, options: Options) -> list[Missing]:
        try:
            self.device(options)
        except UnsupportedError as error:
            return [Missing(error.problem, error.remedy)]
        return super().missing(options)

    def check_model(self, model: Model, limits: Limits, capabilities: Capabilities) -> None:
        super().check_model(model, limits, capabilities)
        if Feature.OPAQUE in model.features:
            _require_built_in_class(model.family)

    def check(self, target: Target[Options]) -> None:
        require_compiler()
        if (rows := target.limits.max_batch_size * target.limits.max_beam_width) > MOST_ROWS:
            raise UnsupportedError(
                f"engine.max_batch_size x engine.max_beam_width is {rows}; engine=aoti takes {MOST_ROWS}.", "Lower one."
            )
        if self.device(target.options) == "cuda":
            _check_gpu(target)

    def device(self, options: Options) -> str:
        return options.resolved_device

    def footprint(self, target: Target[Options], size: float) -> Footprint:
        """On a CPU the weights are expanded, and only the part of the cache that is written becomes resident."""
        number = 4 if target.options.compute_type(target.model) == "float32" else 2
        if self.device(target.options) == "cpu":
            return Footprint(weights=number * target.model.parameters, cache_number=number, library=3e8)
        cache = 1 if target.recipe.kv_cache == "fp8" else number
        return Footprint(weights=size, cache_number=cache, reserves_cache=True, library=1.5e9)

    def packaging(self, target: Target[Options]) -> Packaging:
        decoder = target.model.described()
        programs = decoder.kinds_of_block
        if self.device(target.options) == "cuda":  # a prefill and a decode for each mix of two widths
            mixes = max(2 ** (len(block.products) + 2 * bool(block.experts)) for block in decoder.blocks)
            programs = 2 * min(decoder.layers, programs * mixes)
        return Packaging(
            fused=("qkv", "gate_up"),
            scale_bytes=4,
            float_bytes=4 if target.options.compute_type(target.model) == "float32" else 2,
            block_bytes=2_000,
            other_bytes=(programs + 1) * _PROGRAM_BYTES,
        )

    def toolchain(self, options: Options) -> dict[str, str]:
        kernels = ["triton"] if self.device(options) == "cuda" else []
        return machine.versions("torch", "transformers", *kernels)

    def portable(self, options: Options) -> bool:
        return False

    def precision_tags(self, options: Mapping[str, Any], platform: Mapping[str, str]) -> list[str]:
        """`engine.dtype=auto` is float32 on a CPU, and 16 bits on a GPU."""
        return ["16bit"] if options.get("dtype") == "auto" and platform.get("device") == "cuda" else []

    def max_engine_kl(self, target: Target[Options]) -> float:
        from pipeline.engines.aoti.tolerances import default_engine_kl

        return default_engine_kl(target)

    def build(self, job: "BuildJob[Options]") -> dict[str, Any]:
        from pipeline.engines.aoti.build import build

        return build(job)

    def open(self, job: "OpenJob[Options]") -> "Runner":
        from pipeline.engines.aoti.runner import open_runner

        return open_runner(job)


def _check_gpu(target: Target[Options]) -> None:
    gpu = machine.gpus()[0]
    recipe = target.recipe
    if gpu.sm < _OLDEST_SM:
        raise UnsupportedError(
            f"engine=aoti needs a GPU of sm_{_OLDEST_SM} or later; {gpu.name} is sm_{gpu.sm}.", "Set engine.device=cpu."
        )
    if "fp8" in (recipe.scheme.weights, recipe.head_scheme.weights, recipe.kv_cache) and gpu.sm < _OLDEST_FP8_SM:
        raise UnsupportedError(
            f"FP8 needs a GPU of sm_{_OLDEST_FP8_SM} or later; {gpu.name} is sm_{gpu.sm}.",
            "Use quantize=int8 with quantize.kv_cache=none.",
        )


def _require_built_in_class(model_type: str) -> None:
    """An opaque model is traced through transformers' own class. Only such a model pays for this slow import."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UnsupportedError(
            f"engine=aoti does not take the {model_type} family: it is not described, and transformers "
            f"{machine.version('transformers')} has no class for it. A model's own code cannot be compiled."
        )


ENGINE = Aoti()
