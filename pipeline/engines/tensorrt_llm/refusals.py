"""What TensorRT-LLM would fail on only after a long build, get wrong, or accept and then ignore."""

from typing import NamedTuple

from pipeline.console import log
from pipeline.engines.base import Target
from pipeline.engines.tensorrt_llm.adapters import FIRST_MLP, check_roles, targeted_roles
from pipeline.engines.tensorrt_llm.families import SINCE_1_3
from pipeline.engines.tensorrt_llm.flags import SWIGLU_PLUGINS, check_pass_through
from pipeline.engines.tensorrt_llm.install import Install
from pipeline.engines.tensorrt_llm.options import Backend, Options
from pipeline.errors import ConfigError, UnsupportedError
from pipeline.machine import Gpu
from pipeline.models.decoder import Model, Opaque
from pipeline.models.feed_forward import Experts

# Settings that one backend reads, and the value that asks nothing of the other.
_OWN_SETTINGS: dict[Backend, dict[str, object]] = {
    "tensorrt": {
        **dict.fromkeys(("gemm_plugin", "gpt_attention_plugin", "lora_plugin", "context_fmha"), "auto"),
        **dict.fromkeys(("paged_kv_cache", "remove_input_padding", "context_logits"), True),
        "max_prompt_embedding_table_size": 0,
        "build_flags": {},
    },
    "pytorch": {"llm_args": {}},
}
_FORMATS_OF_FAMILY = {
    ("tensorrt", "phi3"): ("none", "int8", "int8_sq", "fp8"),
    ("tensorrt", "gpt2"): ("none", "int8", "int4", "int8_sq", "fp8"),
    ("tensorrt", "chatglm"): ("none", "int8", "int4", "int4_awq", "int8_sq", "fp8"),
    ("tensorrt", "chatglm1"): ("none", "int8", "int4"),
    # Its loader cuts the fused projections by rows, which packed integers do not survive.
    ("pytorch", "phi3"): ("none", "fp8", "nvfp4"),
    **{
        ("pytorch", family): ("none", "fp8", "nvfp4") for family in ("gemma3_text", "mixtral", "qwen2_moe", "qwen3_moe")
    },
    # Their loaders cut, fuse or transpose weights, and know the scales only of their makers' own quantized releases.
    **{("pytorch", family): ("none",) for family in ("gpt_oss", "deepseek_v3", *SINCE_1_3)},
}
_LORA_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3")
_LORA_FORMATS = ("none", "int8", "int4", "fp8")
_AWQ_SAMPLES = 32


class _Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int


def _sizes(model: Model) -> _Sizes:
    """The first attention and the last feed-forward stand for all."""
    if isinstance(model, Opaque):
        return _Sizes(model.heads, model.kv_heads, model.head_dim, model.ffn)
    attention = model.attentions[0]
    ffn = model.blocks[-1].ffn
    width = ffn.width if isinstance(ffn, Experts) else ffn.up.rows
    return _Sizes(attention.heads, attention.kv_heads, attention.head_dim, width)


def check_target(target: Target[Options], backend: Backend, install: Install) -> None:
    _check_family(target, install)
    _check_settings(target, backend)
    _check_format(target, backend)
    _check_parallelism(target, backend)
    _check_adapters(target, backend, install)
    if backend == "tensorrt":
        _check_builder(target)
        _check_quantizer(target)
    if install.gpus:
        _check_gpu(target, backend, install.gpus[0])


def _check_family(target: Target[Options], install: Install) -> None:
    family = target.model.family
    if family in SINCE_1_3 and install.absence is None and not install.at_least("1.3.0"):
        raise UnsupportedError(
            f"TensorRT-LLM {install.version} has no class for {family} models.",
            "Name an install of 1.3.0 or later in engine.command, or use engine=aoti.",
        )
    if family in ("gpt_oss", "gemma4_text") and target.options.pipeline_parallel > 1:
        raise UnsupportedError(
            f"{family} models cannot be split by engine.pipeline_parallel.", "Use engine.tensor_parallel."
        )


def _check_settings(target: Target[Options], backend: Backend) -> None:
    options = target.options
    limits = target.limits
    other: Backend = "pytorch" if backend == "tensorrt" else "tensorrt"
    for name, neutral in _OWN_SETTINGS[other].items():
        if getattr(options, name) != neutral:
            raise ConfigError(
                f"engine.{name}={getattr(options, name)} would be ignored by the {backend} backend.",
                f"Set engine.{name}={str(neutral).lower()}, or engine.backend={other}.",
            )
    check_pass_through(options)
    if limits.max_input_len >= limits.max_seq_len:
        raise ConfigError(
            f"engine.max_input_len={limits.max_input_len} leaves no room for an answer in {limits.max_seq_len} tokens.",
            "Set engine.max_input_len=auto.",
        )
    needed = max(limits.max_input_len, limits.max_batch_size * limits.max_beam_width)
    if options.tokens_per_step(limits) < needed:
        raise ConfigError(
            f"engine.max_num_tokens={options.tokens_per_step(limits)} cannot hold the longest prompt, or a full batch.",
            f"Set it to {needed} or more.",
        )


def _check_format(target: Target[Options], backend: Backend) -> None:
    recipe = target.recipe
    family = target.model.family
    if recipe.format not in (formats := _FORMATS_OF_FAMILY.get((backend, family), (recipe.format,))):
        raise UnsupportedError(
            f"The {backend} backend does not take quantize={recipe.format} for {family} models.",
            f"Choose one of {', '.join(formats)}.",
        )
    if recipe.kv_cache != "none" and (family == "chatglm1" or (backend, recipe.format) == ("pytorch", "none")):
        raise UnsupportedError(
            f"The {backend} backend does not take quantize.kv_cache=fp8 with quantize={recipe.format} for {family}.",
            "Set quantize.kv_cache=none.",
        )
    if target.options.strict and (recipe.format != "none" or recipe.kv_cache != "none"):
        raise UnsupportedError(
            "TensorRT-LLM's quantized kernels take 16-bit activations, not engine.dtype=float32.",
            "Set engine.dtype=auto, or quantize=none.",
        )
    if recipe.format == "w4a8_awq" and recipe.group_size != 128:
        raise UnsupportedError(
            f"quantize=w4a8_awq has kernels for groups of 128 only, not {recipe.group_size}.",
            "Set quantize.group_size=128, or quantize=int4_awq.",
        )


def _check_parallelism(target: Target[Options], backend: Backend) -> None:
    options = target.options
    model = target.model
    recipe = target.recipe
    ways = options.tensor_parallel
    stages = options.pipeline_parallel
    # Phi-3's converter gives one rank the whole gate and another the whole up projection. Neither family has stages.
    if backend == "tensorrt" and model.family == "phi3" and options.world_size > 1:
        raise UnsupportedError(
            "The tensorrt backend cannot split Phi-3 by engine.tensor_parallel or engine.pipeline_parallel.",
            "Set both to 1, or engine.backend=pytorch.",
        )
    if model.family.startswith("chatglm") and stages > 1:
        raise UnsupportedError("ChatGLM cannot be split by engine.pipeline_parallel.", "Use engine.tensor_parallel.")
    heads, kv_heads, head_dim, ffn = _sizes(model)
    shared = ways % kv_heads == 0 and not (model.family == "chatglm" and recipe.calibrated)
    sizes = {"attention heads": heads, "MLP columns": ffn, "KV heads": ways if shared else kv_heads}
    for what, size in sizes.items():
        if size % ways:
            raise UnsupportedError(
                f"engine.tensor_parallel={ways} does not divide the model's {size} {what}.", "Choose one that does."
            )
    if model.layers % stages:
        raise UnsupportedError(
            f"engine.pipeline_parallel={stages} does not divide the model's {model.layers} layers.",
            "Choose one that does.",
        )
    # Its plain int4 has one scale for each row.
    group = None if recipe.format == "int4" else recipe.scheme.group
    for width in (model.hidden, heads * head_dim // ways, ffn // ways):
        if group and width % group:
            raise UnsupportedError(
                f"At engine.tensor_parallel={ways} a layer has {width} columns on each GPU, "
                f"which groups of {group} do not divide.",
                "Lower quantize.group_size (64 is the least) or engine.tensor_parallel, or choose quantize=fp8.",
            )
    if counts := {"-n", "-np", "--n", "--np", "-c"} & {word.partition("=")[0] for word in options.mpirun}:
        raise ConfigError(
            f"engine.mpirun sets a world size with {min(counts)}, but it must be the engine's: {options.world_size}.",
            "Leave it out; it follows from engine.tensor_parallel and engine.pipeline_parallel.",
        )


def _check_adapters(target: Target[Options], backend: Backend, install: Install) -> None:
    options = target.options
    family = target.model.family
    name = target.recipe.format
    if family.startswith("chatglm") and target.config.lora.sources:
        raise UnsupportedError("TensorRT-LLM takes no adapter for ChatGLM.", "Merge it with the makers' code first.")
    if not target.runtime_adapters:
        for key in ("max_lora_rank", "lora_plugin"):
            if getattr(options, key) not in ("auto", "disable"):
                raise ConfigError(
                    f"engine.{key} would be ignored without run-time adapters.", "Set it to auto, or set lora.sources."
                )
        return
    if family not in _LORA_FAMILIES or name not in _LORA_FORMATS:
        raise UnsupportedError(
            f"TensorRT-LLM cannot apply an adapter at run time to {family} with quantize={name}.",
            f"Set lora.mode=merged. Run-time adapters take {', '.join(_LORA_FAMILIES)} in {', '.join(_LORA_FORMATS)}.",
        )
    if options.lora_plugin == "disable":
        raise ConfigError("engine.lora_plugin=disable would drop the adapters.", "Set it to auto, or lora.mode=merged.")
    if options.llm_args.get("cuda_graph_config") is not None:
        raise ConfigError("engine.llm_args.cuda_graph_config cannot be combined with adapters.", "Leave it out.")
    decoder = target.model.described()
    roles = {role for given in target.runtime_adapters for role in targeted_roles(given, decoder)}
    check_roles(roles, decoder, backend, install)
    for plugin in SWIGLU_PLUGINS:
        if roles & FIRST_MLP and options.build_flags.get(plugin) == "fp8":
            raise UnsupportedError(
                f"engine.build_flags.{plugin} takes no adapter on the gate or up projection.",
                "Leave it out, or set lora.mode=merged.",
            )
    rank = max(max([given["r"], *(given.get("rank_pattern") or {}).values()]) for given in target.runtime_adapters)
    if options.max_lora_rank != "auto" and options.max_lora_rank < rank:
        raise ConfigError(
            f"engine.max_lora_rank={options.max_lora_rank}, but an adapter has {rank}.", "Set it to auto."
        )


def _check_builder(target: Target[Options]) -> None:
    options = target.options
    family = target.model.family
    limits = target.limits
    required = {
        "paged_kv_cache=true": options.paged_kv_cache,
        "remove_input_padding=true": options.remove_input_padding,
        "gpt_attention_plugin=auto": options.gpt_attention_plugin != "disable",
    }
    if missing := next((setting for setting, met in required.items() if not met), None):
        raise UnsupportedError(
            f"trtllm-build would make an engine without {missing.partition('=')[0]}, but ModelRunnerCpp loads none.",
            f"Set engine.{missing}.",
        )
    dtype = options.dtype_for(target.model)
    for name in ("gemm_plugin", "gpt_attention_plugin", "lora_plugin"):
        if getattr(options, name) not in ("auto", "disable", dtype, target.recipe.format):
            raise ConfigError(
                f"engine.{name}={getattr(options, name)} does not suit {dtype} with quantize={target.recipe.format}.",
                "Set it to auto.",
            )
    if options.context_fmha is True and (options.strict or family == "chatglm1"):
        raise UnsupportedError(
            "engine.context_fmha=true works neither in float32 nor for ChatGLM-6B.", "Set engine.context_fmha=auto."
        )
    if options.context_logits and options.pipeline_parallel > 1:
        # The first stage waits for logits that the last one never sends; see its runtime/model_runner.py.
        raise UnsupportedError(
            "The tensorrt backend hangs on its context logits when engine.pipeline_parallel is above 1.",
            "Use engine.tensor_parallel or engine.backend=pytorch, "
            "or set engine.context_logits=false reference.enabled=false.",
        )
    if not options.context_logits and target.config.reference.enabled:
        raise ConfigError(
            "Fidelity cannot be measured with engine.context_logits=false.",
            "Set it to true, or set reference.enabled=false.",
        )
    if 0 < options.max_prompt_embedding_table_size < limits.max_batch_size:
        raise ConfigError(
            f"engine.max_prompt_embedding_table_size is shared among {limits.max_batch_size} prompts, and leaves each "
            "no token.",
            "Set it to engine.max_batch_size times the virtual tokens of one prompt.",
        )


def _check_quantizer(target: Target[Options]) -> None:
    recipe = target.recipe
    settings = target.config.quantize
    if target.model.family.startswith("chatglm") and not target.config.model.trust_remote_code:
        raise UnsupportedError(
            "TensorRT-LLM reads ChatGLM through the makers' code, and model.trust_remote_code is off.",
            "Set it to true and pin model.revision. ChatGLM2 and 3 need no such code with engine=aoti.",
        )
    ignored = {
        "quantize.exclude": (recipe.exclude, "Leave it empty, or set engine.backend=pytorch."),
        "quantize.device=cpu": (recipe.calibrated and settings.device == "cpu", "Set it to auto: it needs a GPU."),
        "quantize.group_size": (
            recipe.format == "int4" and settings.group_size != "auto",
            "Its int4 has one scale for each row. For groups, set quantize=int4_awq.",
        ),
        f"quantize.calib.size={target.calibration.size}": (
            recipe.method.smoothing == "awq" and target.calibration.size > _AWQ_SAMPLES,
            f"Its AWQ reads {_AWQ_SAMPLES} samples at most; ask for no more.",
        ),
    }
    for setting, (asked, remedy) in ignored.items():
        if asked:
            raise UnsupportedError(f"TensorRT-LLM's quantizer would ignore {setting}.", remedy)


def _check_gpu(target: Target[Options], backend: Backend, gpu: Gpu) -> None:
    name = target.recipe.format
    needs = {
        "fp8": (gpu.sm >= 89, "89 or later"),
        "w4a8_awq": (gpu.sm in (89, 90), "89 or 90"),
        "nvfp4": (gpu.sm >= 100, "100 or later"),
    }
    if backend == "tensorrt":
        needs |= dict.fromkeys(("int8", "int4", "int8_sq"), (not 100 <= gpu.sm < 120, "below 100, or 120"))
    met, wanted = needs.get(name, (True, ""))
    if not met:
        raise UnsupportedError(
            f"quantize={name} needs SM {wanted} on TensorRT-LLM, but the {gpu.name} is SM {gpu.sm}.",
            f"Set quantize={'fp8' if gpu.sm >= 89 else 'int4_awq'} or quantize=none.",
        )
    # Its own tests skip Phi-3-mini in FP8 there, but not Phi-4-mini, whose heads are of 128.
    if name == "fp8" and gpu.sm >= 100 and _sizes(target.model).head_dim == 96:
        problem = f"FP8 with attention heads of 96, as in Phi-3-mini, needs SM 89 or 90; the {gpu.name} is SM {gpu.sm}."
        if backend == "tensorrt":
            raise UnsupportedError(problem, "Set quantize=none quantize.kv_cache=none, or try engine.backend=pytorch.")
        log.warning("%s The pytorch backend may fail there, or fall back on slow kernels.", problem)
