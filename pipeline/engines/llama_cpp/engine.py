"""What the llama.cpp engine takes."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pipeline.budget import Packaging
from pipeline.engines.base import Capabilities, Engine, Footprint, OwnFormat, Target
from pipeline.engines.llama_cpp.layout import LAYOUTS, rounds_yarn_ramp
from pipeline.engines.options import EngineOptions
from pipeline.errors import ConfigError, UnsupportedError
from pipeline.formats import FLOAT, INT4, INT8, CheckpointRequirements, Scheme
from pipeline.limits import Limits
from pipeline.models.decoder import Block, Model
from pipeline.models.features import Feature
from pipeline.models.mixers import Attention, DeltaNet
from pipeline.records import Auto

if TYPE_CHECKING:
    from pipeline.checkpoints.requantized import Requantized
    from pipeline.engines.jobs import BuildJob, OpenJob
    from pipeline.manifest import Manifest
    from pipeline.runtime.runner import Runner
    from pipeline.text.embedded import EmbeddedText

MODEL_FILE = "model.gguf"
ADAPTER_FILE = "adapter.gguf"
FIRST_ADAPTER = f"lora/0/{ADAPTER_FILE}"
MODELFILE = "Modelfile"
BLOCK = 32  # columns that share a scale in Q8_0 and Q4_0
_CHOICES = (  # of `quantize=auto`, beside 4-bit integers
    Scheme(weights="iq4_nl", group=BLOCK),
    Scheme(weights="int5", group=BLOCK),
    Scheme(weights="int6", group=16),
    Scheme(weights="int8", group=BLOCK),
)
_MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ
GgufType = Literal[
    "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS",
    "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K",
]  # fmt: skip


class Options(EngineOptions):
    gguf_type: GgufType | None
    flash_attention: bool | Auto
    importance_matrix: bool = False

    @property
    def float_type(self) -> str:
        """The ggml type of the KV cache, of adapters, and of matrices that are not quantized."""
        return {"float32": "F32", "bfloat16": "BF16"}.get(self.dtype, "F16")

    @property
    def flash(self) -> bool:
        return not self.strict if self.flash_attention == "auto" else self.flash_attention


class LlamaCpp(Engine[Options]):
    name = "llama_cpp"
    title = "llama.cpp"
    options = Options
    capabilities = Capabilities(
        features=frozenset().union(*(layout.features for layout in LAYOUTS.values())),
        families={family: layout.features for family, layout in LAYOUTS.items()},
        schemes=(FLOAT, INT8, INT4),
        heads=("none", "int8", "int4"),
        # The file has a scale for every 32 columns in any case, so a larger group would save nothing.
        group_sizes=(32, 64, 128),
        dtypes=("float32", "float16", "bfloat16"),
        runtime_lora=True,
        attention_sinks=True,
    )
    libraries = ("llama-cpp-python", "gguf")
    extra = "llama-cpp"

    def check_model(self, model: Model, limits: Limits, capabilities: Capabilities) -> None:
        from pipeline.engines.llama_cpp.refusals import require_fit

        super().check_model(model, limits, capabilities)
        require_fit(model.described())

    def check(self, target: Target[Options]) -> None:
        _check_options(target)
        _check_family(target)
        limits = target.limits
        recipe = target.recipe
        if (rows := limits.max_batch_size * limits.max_beam_width) > _MAX_SEQUENCES:
            raise UnsupportedError(
                f"engine.max_batch_size times engine.max_beam_width is {rows}; llama.cpp takes {_MAX_SEQUENCES}.",
                "Lower one of them.",
            )
        widths = set()
        if recipe.scheme != FLOAT or target.options.gguf_type:
            widths = target.model.input_widths
        elif recipe.head_scheme != FLOAT:
            widths = {target.model.hidden}
        if odd := sorted(width for width in widths if width % BLOCK):
            raise UnsupportedError(
                f"A layer has {odd[0]} columns, and llama.cpp quantizes in blocks of {BLOCK}.",
                "Leave the model unquantized, or choose another engine.",
            )

    def requirements(self, target: Target[Options]) -> CheckpointRequirements:
        if not target.recipe.rescales_inputs:
            return CheckpointRequirements()
        method = target.recipe.method
        roles = (role for block in target.model.blocks for role in unfoldable_roles(block, method.compensate))
        choices = (target.recipe.scheme, *_CHOICES) if method.search else ()
        return CheckpointRequirements(unsmoothed=tuple(dict.fromkeys(roles)), choices=choices)

    def packaging(self, target: Target[Options]) -> Packaging:
        layout = LAYOUTS[target.model.family]
        return Packaging(
            fused=layout.fused,
            scale_bytes=2,
            float_bytes=4 if target.options.float_type == "F32" else 2,
            tied_copies=2 if "output" in layout.required else 1,
            block_bytes=2_000,
            other_bytes=10_000,
            tokenizer_copies=2,
            token_bytes=8,
            adapter_copies=3 if target.options.float_type == "F32" else 2,
        )

    def reads_importance(self, options: Options) -> bool:
        """Q8_0 has no search that it could steer."""
        return options.importance_matrix and options.gguf_type not in (None, "Q8_0")

    def footprint(self, target: Target[Options], size: float) -> Footprint:
        if name := target.options.gguf_type:
            bits = int(name.partition("Q")[2][0]) + 0.8  # with its scales, and the tensors that get more
            size = target.model.parameters * bits / 8
        return Footprint(weights=size, cache_number=4 if target.options.float_type == "F32" else 2)

    def portable(self, options: Options) -> bool:
        """llama.cpp's quantizer is compiled for this processor, and its search for scales rounds accordingly."""
        return options.gguf_type is None

    def own_format(self, options: Mapping[str, Any]) -> OwnFormat | None:
        from pipeline.engines.llama_cpp.tolerances import GGUF_LOSSES

        name = options.get("gguf_type")
        return OwnFormat(name, *GGUF_LOSSES[name]) if name else None

    def precision_tags(self, options: Mapping[str, Any], platform: Mapping[str, str]) -> list[str]:
        """Flash attention sums in 16 bits. At strict precision it is always off."""
        return ["no_flash"] if options.get("flash_attention") is False and options.get("dtype") != "float32" else []

    def max_engine_kl(self, target: Target[Options]) -> float:
        from pipeline.engines.llama_cpp.tolerances import default_engine_kl

        return default_engine_kl(target)

    def build(self, job: "BuildJob[Options]") -> dict[str, Any]:
        from pipeline.engines.llama_cpp.build import build

        return build(job)

    def open(self, job: "OpenJob[Options]") -> "Runner":
        from pipeline.engines.llama_cpp.runner import open_runner

        return open_runner(job)

    def requantized(self, checkpoint: Path, folder: Path) -> "Requantized":
        from pipeline.engines.llama_cpp.read_back import requantized

        return requantized(checkpoint, folder)

    def embedded_text(self, folder: Path) -> "AbstractContextManager[EmbeddedText | None]":
        from pipeline.engines.llama_cpp.read_back import embedded_text

        return embedded_text(folder)

    def commands(self, manifest: "Manifest") -> list[list[str]]:
        serve = ["llama-server", "--model", MODEL_FILE, "--ctx-size", str(manifest.limits.max_seq_len), "--jinja"]
        if manifest.adapters:
            serve += ["--lora", FIRST_ADAPTER]
        # Its defaults are a 16-bit cache and flash attention.
        if (cache := manifest.details["kv_cache_type"].lower()) != "f16":
            serve += ["--cache-type-k", cache, "--cache-type-v", cache]
        if not manifest.details["flash_attention"]:
            serve += ["--flash-attn", "off"]
        name = re.sub(r"[^a-z0-9]+", "-", manifest.origin.source.rpartition("/")[2].lower()).strip("-")[:60] or "model"
        return [serve, ["ollama", "create", name, "--file", MODELFILE]]

    def caveats(self, manifest: "Manifest") -> list[str]:
        caveats = []
        if len(manifest.adapters) > 1:
            caveats.append(
                f"These commands apply only the first adapter, {FIRST_ADAPTER}. For another, put its uid in that "
                f"path, in the command or in {MODELFILE}."
            )
        if differences := manifest.details["tokenizer"]["differs_on"]:
            caveats.append(
                f"llama.cpp's tokenizer differs from the model's on: {'; '.join(differences)}. "
                "`enginesmith serve` uses the model's own."
            )
        return caveats

    def export(self, folder: Path, manifest: "Manifest") -> list[str]:
        from pipeline.engines.llama_cpp.ollama import write_modelfile

        return write_modelfile(folder, manifest)


def unfoldable_roles(block: Block, by_value_head: bool) -> list[str]:
    """The graph has no multiply for smoothing, so each factor must fold into the norm or the rows that make the input.

    `by_value_head` says that query heads which share a value head share their factors too.
    """
    mixer = block.mixer
    normed = {projection for siblings in block.siblings if siblings.norm for projection in siblings.modules}
    roles = [role for role, projections in block.products.items() if projections.modules[0] not in normed]
    foldable = []
    # With fewer key heads, one row of v would feed several columns of o.
    if isinstance(mixer, Attention) and (by_value_head or mixer.heads == mixer.kv_heads) and not mixer.v_norm:
        foldable.append("o")
    if "gate" in block.linears:  # without one, the activation lies between up and down
        foldable.append("down")
    return [role for role in roles if role not in foldable and not block.products[role].parts[0].keep_float]


def _check_family(target: Target[Options]) -> None:
    decoder = target.model.described()
    if target.options.strict and rounds_yarn_ramp(decoder):
        raise UnsupportedError(
            f"engine.dtype=float32 is strict precision, but this model has {Feature.YARN_FRACTIONS.value}, which "
            "llama.cpp rounds.",
            "Set engine.dtype=auto, and let the gate judge the difference. Or choose engine=openvino.",
        )
    if target.runtime_adapters and Feature.LATENT_ATTENTION in decoder.features:
        raise UnsupportedError(
            "llama.cpp applies no adapter to latent attention.", "Set lora.mode=merged, or choose engine=openvino."
        )
    for block in decoder.blocks:
        if target.recipe.group_size and isinstance(block.mixer, DeltaNet) and block.mixer.value_dim % BLOCK:
            raise UnsupportedError(
                f"llama.cpp reorders the heads of linear attention, and one of {block.mixer.value_dim} values is no "
                f"whole number of its blocks of {BLOCK}.",
                "Set quantize=int8, or choose engine=openvino.",
            )


def _check_options(target: Target[Options]) -> None:
    options = target.options
    recipe = target.recipe
    if options.gguf_type and (recipe.scheme != FLOAT or recipe.head_scheme != FLOAT):
        raise ConfigError(
            f"engine.gguf_type={options.gguf_type} would round weights that quantize={recipe.format} with "
            f"quantize.head={recipe.head} has rounded already.",
            "Set quantize=none and quantize.head=auto, or set engine.gguf_type=null.",
        )
    if options.strict and (options.gguf_type or options.flash):
        key = "gguf_type" if options.gguf_type else "flash_attention"
        raise ConfigError(
            f"engine.dtype=float32 is strict precision, but engine.{key} asks for a lossy shortcut.",
            f"Leave engine.{key} at its default, or set engine.dtype=auto.",
        )


ENGINE = LlamaCpp()
