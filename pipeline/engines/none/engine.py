"""What vLLM and SGLang take, going by their source."""

from typing import TYPE_CHECKING, Any

from pipeline.engines.base import STRICT_KL, Capabilities, Engine, Footprint, Target
from pipeline.engines.options import EngineOptions
from pipeline.errors import UnsupportedError
from pipeline.formats import FLOAT, CheckpointRequirements
from pipeline.models.features import DESCRIBED

if TYPE_CHECKING:
    from pipeline.engines.jobs import BuildJob, OpenJob
    from pipeline.manifest import Manifest
    from pipeline.runtime.runner import Runner

# Their loaders go by the makers' names of tensors. In these families our checkpoint has those names.
_DENSE = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "granite", "smollm3", "olmo2", "olmo3")
_WITH_EXPERTS = ("qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3")


class Options(EngineOptions):
    pass


class NoEngine(Engine[Options]):
    name = "none"
    title = "simulated"
    options = Options
    capabilities = Capabilities(
        features=DESCRIBED,
        families=dict.fromkeys((*_DENSE, *_WITH_EXPERTS), DESCRIBED),
        named_formats=("none", "fp8", "nvfp4"),
        kv_caches=("none", "fp8"),
        dtypes=("float16", "bfloat16"),
    )
    libraries = ("torch", "transformers")
    notes = (
        "This is a checkpoint with no engine. Its goldens and speeds are those of a simulation in PyTorch. "
        "Check your server with `enginesmith verify --url`.",
    )

    def check(self, target: Target[Options]) -> None:
        if target.recipe.scheme == FLOAT and target.recipe.kv_cache != "none":
            raise UnsupportedError(
                "vLLM reads no checkpoint in which only the cache is quantized.",
                "Set quantize=fp8, or quantize.kv_cache=none.",
            )

    def requirements(self, target: Target[Options]) -> CheckpointRequirements:
        """Their kernels for FP8 and NVFP4 take only 16-bit activations."""
        if target.options.dtype != "auto":
            return CheckpointRequirements(dtype=target.options.dtype)
        if not target.recipe.rounds:
            return CheckpointRequirements()
        return CheckpointRequirements(dtype="bfloat16" if target.model.dtype == "bfloat16" else "float16")

    def footprint(self, target: Target[Options], size: float) -> Footprint:
        return Footprint(weights=4 * target.model.parameters, cache_number=4, library=5e8)

    def max_engine_kl(self, target: Target[Options]) -> float:
        """A rounded activation tips into the next value at the least difference, as between decode and prefill."""
        return target.recipe.preset.max_kl + 0.03 if target.recipe.rounds_activations else STRICT_KL

    def commands(self, manifest: "Manifest") -> list[list[str]]:
        length = str(manifest.limits.max_seq_len)
        vllm = ["vllm", "serve", ".", "--max-model-len", length]
        sglang = ["python", "-m", "sglang.launch_server", "--model-path", ".", "--context-length", length]
        if manifest.recipe.kv_cache == "fp8":
            return [[*command, "--kv-cache-dtype", "fp8_e4m3"] for command in (vllm, sglang)]
        return [vllm, sglang]

    def caveats(self, manifest: "Manifest") -> list[str]:
        return ["These commands follow the source of vLLM and SGLang. Enginesmith's tests have run neither."]

    def build(self, job: "BuildJob[Options]") -> dict[str, Any]:
        from pipeline.engines.none.build import build

        return build(job)

    def open(self, job: "OpenJob[Options]") -> "Runner":
        from pipeline.engines.none.runner import open_runner

        return open_runner(job)


ENGINE = NoEngine()
