"""What the OpenVINO engine takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pipeline import machine
from pipeline.budget import Packaging
from pipeline.engines.base import Capabilities, Engine, Footprint, Missing, Suggestion, Target
from pipeline.engines.options import EngineOptions
from pipeline.errors import ConfigError
from pipeline.formats import FLOAT, INT4, INT8
from pipeline.models.decoder import Model
from pipeline.models.features import DESCRIBED, Feature
from pipeline.records import Auto, Natural

if TYPE_CHECKING:
    from pipeline.engines.jobs import BuildJob, OpenJob
    from pipeline.manifest import Manifest
    from pipeline.runtime.runner import Runner

MODEL_FILE = "openvino_model.xml"
GENAI_EXAMPLE = "run_genai.py"
# OpenVINO's transformation finds no cache of their own in these, or cannot carry their arithmetic.
_UNPAGED = (
    Feature.ATTENTION_SOFTCAP,
    Feature.LEARNED_SINKS,
    Feature.SHARED_KV,
    Feature.LATENT_ATTENTION,
    Feature.DELTA_NET,
    Feature.SHORT_CONV,
)
_INTEGER_PRODUCTS = {"avx_vnni", "avx512_vnni"}
_BF16_PRODUCTS = {"avx512_bf16", "amx_bf16"}


def unpaged_features(model: Model) -> list[Feature]:
    return [feature for feature in _UNPAGED if feature in model.features]


class Options(EngineOptions):
    RUN_TIME = EngineOptions.RUN_TIME | {"paged_attention": "auto"}

    kv_cache_precision: Literal["f32", "f16", "u8"] | Auto
    activation_group_size: Natural
    compute: Literal["f32", "bf16"] = "f32"
    paged_attention: bool | Auto = False

    def pages(self, model: Model) -> bool:
        """Whether the runner uses PagedAttention, on this machine."""
        return bool(self.paged_attention) and self.paging_obstacle(model) is None

    def paging_obstacle(self, model: Model) -> str | None:
        if self.kv_cache_precision == "u8":
            return "engine.kv_cache_precision is u8"
        if found := unpaged_features(model):
            return f"this model has {found[0].value}"
        if any(attention.head_dim % 16 for attention in model.described().attentions):
            return "16 does not divide the size of this model's heads"
        if "avx2" not in machine.hardware("cpu").extensions:
            return "this processor lacks AVX2"
        return None

    def properties(self) -> dict[str, str]:
        """OpenVINO's own defaults for these differ from one CPU to the next, so all three are always set."""
        cache = "f32" if self.strict else {"f32": "f16", "bf16": "bf16"}[self.compute]
        return {
            "INFERENCE_PRECISION_HINT": self.compute,
            "KV_CACHE_PRECISION": cache if self.kv_cache_precision == "auto" else self.kv_cache_precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(self.activation_group_size),
        }


class OpenVino(Engine[Options]):
    name = "openvino"
    title = "OpenVINO"
    options = Options
    capabilities = Capabilities(
        features=DESCRIBED,
        schemes=(FLOAT, INT8, INT4),
        heads=("none", "int8", "int4"),
        dtypes=("float32", "float16"),
        runtime_lora=True,
        attention_sinks=True,
    )
    libraries = ("openvino",)

    def missing(self, options: Options) -> list[Missing]:
        missing = super().missing(options)
        # OpenVINO would compute in float32 and say nothing, so the gate would judge another engine than is deployed.
        if options.compute == "bf16" and not _BF16_PRODUCTS & self.hardware(options).extensions:
            problem = "engine.compute is bf16, and this processor has neither AVX512-BF16 nor AMX."
            missing.append(Missing(problem, "Use a processor that has, or build with engine.compute=f32."))
        return missing

    def suggestions(self, hardware: machine.Hardware) -> list[Suggestion]:
        found = []
        if _INTEGER_PRODUCTS & hardware.extensions:
            found.append(Suggestion("engine.activation_group_size=32", "integer weights are multiplied by VNNI"))
        if _BF16_PRODUCTS & hardware.extensions:
            found.append(Suggestion("engine.compute=bf16", "all weights are multiplied in bfloat16"))
        return found

    def warnings(self, options: Options) -> list[str]:
        if options.activation_group_size and not _INTEGER_PRODUCTS & self.hardware(options).extensions:
            return [
                "This processor has no VNNI, so engine.activation_group_size does nothing here and is not measured. "
                "Build on the kind of processor that will run the engine."
            ]
        return []

    def check(self, target: Target[Options]) -> None:
        options = target.options
        lossy = options.kv_cache_precision not in ("auto", "f32") or options.activation_group_size
        if options.strict and (lossy or options.compute != "f32"):
            raise ConfigError(
                "engine.dtype=float32 is strict precision, but engine.compute, engine.kv_cache_precision or "
                "engine.activation_group_size asks for a lossy shortcut.",
                "Leave them at their defaults, or set engine.dtype=auto.",
            )
        if options.compute == "bf16" and options.kv_cache_precision in ("f32", "f16"):
            raise ConfigError(
                f"engine.compute=bf16 cannot keep engine.kv_cache_precision={options.kv_cache_precision}.",
                "Set the cache to auto, which is bf16 here, or to u8.",
            )
        if options.paged_attention is True and (obstacle := options.paging_obstacle(target.model)):
            raise ConfigError(f"engine.paged_attention is true, but {obstacle}.", "Set it to auto.")

    def footprint(self, target: Target[Options], size: float) -> Footprint:
        """The CPU plugin lays the weights out anew."""
        cache = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1}[target.options.properties()["KV_CACHE_PRECISION"]]
        return Footprint(weights=size, mapped=size, cache_number=cache)

    def packaging(self, target: Target[Options]) -> Packaging:
        floats = 4 if target.options.strict else 2
        model = target.model.described()
        # The XML has about 700 bytes for each node.
        graph = max(45_000 + 10_000 * len(block.norms) + 60_000 * bool(block.experts) for block in model.blocks)
        graph += 40_000 * model.recurrent + 20_000 * bool(model.layer_inputs) + 30_000 * bool(target.runtime_adapters)
        return Packaging(
            fused=("qkv", "gate_up"), scale_bytes=4, float_bytes=floats, block_bytes=graph, other_bytes=80_000
        )

    def kernels(self, options: Options) -> dict[str, str]:
        return {"attention": "paged"} if options.paged_attention else {}

    def other_ways(self, options: Options, model: Model) -> dict[str, dict[str, Any]]:
        return {"stateful": {"paged_attention": False}} if options.pages(model) else {}

    def precision_tags(self, options: Mapping[str, Any], platform: Mapping[str, str]) -> list[str]:
        tags = []
        usual_cache = "f32" if options.get("dtype") == "float32" else "f16"
        if options.get("kv_cache_precision", "auto") not in ("auto", usual_cache):
            tags.append(f"cache_{options['kv_cache_precision']}")
        if options.get("activation_group_size"):
            tags.append(f"activations_g{options['activation_group_size']}")
        if options.get("compute", "f32") != "f32":
            tags.append(f"compute_{options['compute']}")
        return tags

    def max_engine_kl(self, target: Target[Options]) -> float:
        from pipeline.engines.openvino.tolerances import default_engine_kl

        return default_engine_kl(target)

    def commands(self, manifest: "Manifest") -> list[list[str]]:
        return [["python", GENAI_EXAMPLE, "Name a river."]]

    def caveats(self, manifest: "Manifest") -> list[str]:
        caveats = []
        if manifest.adapters:
            caveats.append(
                "OpenVINO GenAI and Model Server drop the run-time adapters, and run the base model with no warning. "
                "For them, build with lora.mode=merged. `enginesmith serve` applies the adapters."
            )
        if found := unpaged_features(manifest.model):
            caveats.append(
                f"OpenVINO's paged attention cannot run a model with {found[0].value}. Give GenAI "
                f"ATTENTION_BACKEND=SDPA, as {GENAI_EXAMPLE} does, and Model Server --pipeline_type LM."
            )
        return caveats

    def export(self, folder: Path, manifest: "Manifest") -> list[str]:
        from pipeline.engines.openvino.genai import write_genai_files

        return write_genai_files(folder, manifest)

    def build(self, job: "BuildJob[Options]") -> dict[str, Any]:
        from pipeline.engines.openvino.build import build

        return build(job)

    def open(self, job: "OpenJob[Options]") -> "Runner":
        from pipeline.engines.openvino.runner import open_runner

        return open_runner(job)


ENGINE = OpenVino()
