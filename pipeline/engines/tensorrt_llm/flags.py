"""Our settings as flags of `trtllm-build`, and as arguments of `LLM` and `trtllm-serve`."""

import difflib
from collections.abc import Collection
from typing import Any

from pipeline.console import log
from pipeline.engines.tensorrt_llm.options import Options
from pipeline.errors import ConfigError
from pipeline.formats import Quantization
from pipeline.limits import Limits

_SWITCH = ("enable", "disable")
_DTYPES = ("auto", "float16", "float32", "bfloat16", "disable")
# What may be passed through, and its values. Left out: flags that a setting gives, that need another kind of model,
# or that make an engine which `ModelRunnerCpp` cannot load as it is.
BUILD_FLAGS: dict[str, tuple[str, ...] | type] = {
    "fast_build": bool,
    "fuse_fp4_quant": _SWITCH,
    "gemm_allreduce_plugin": ("float16", "bfloat16", "disable"),
    "gemm_swiglu_plugin": ("fp8", "disable"),
    "log_level": ("error", "warning", "info", "verbose", "debug"),
    "logits_dtype": ("float16", "float32"),
    "low_latency_gemm_plugin": ("fp8", "disable"),
    "low_latency_gemm_swiglu_plugin": ("fp8", "disable"),
    "monitor_memory": bool,
    "multiple_profiles": _SWITCH,
    "nccl_plugin": _DTYPES,
    "norm_quant_fusion": _SWITCH,
    "opt_num_tokens": int,
    "pp_reduce_scatter": ("disable",),  # the builder asserts that only Mixtral has it
    "profiling_verbosity": ("layer_names_only", "detailed", "none"),
    "reduce_fusion": _SWITCH,
    "tokens_per_block": int,
    "use_fp8_context_fmha": _SWITCH,
    "use_fused_mlp": _SWITCH,
    "use_paged_context_fmha": _SWITCH,
    "user_buffer": _SWITCH,
    "weight_sparsity": bool,
    "workers": int,
}
SWIGLU_PLUGINS = ("gemm_swiglu_plugin", "low_latency_gemm_swiglu_plugin")
LLM_ARGS = (
    "allreduce_strategy",
    "attn_backend",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "enable_autotuner",
    "enable_chunked_prefill",
    "garbage_collection_gen0_threshold",
)


def check_pass_through(options: Options) -> None:
    for name in options.llm_args:
        _require_known("llm_args", name, LLM_ARGS, options)
    for name, value in options.build_flags.items():
        _require_known("build_flags", name, BUILD_FLAGS, options)
        takes = BUILD_FLAGS[name]
        if isinstance(takes, tuple):
            valid = value in takes
            wanted = " or ".join(takes)
        else:
            valid = type(value) is takes
            wanted = "true or false" if takes is bool else "a number"
        if not valid:
            raise ConfigError(f"engine.build_flags.{name} is {value!r}.", f"It should be {wanted}.")
    if "nccl_plugin" in options.build_flags:
        log.warning("engine.build_flags.nccl_plugin has no effect: trtllm-build overwrites it. Leave it out.")


def _require_known(group: str, name: str, known: Collection[str], options: Options) -> None:
    if name in known:
        return
    close = difflib.get_close_matches(name, known, 1, 0.8)
    if name in options.plain():
        remedy = f"Set engine.{name} instead."
    else:
        remedy = f"Did you mean {close[0]}?" if close else f"These are: {', '.join(known)}."
    raise ConfigError(f"engine.{group}.{name} is not passed on to TensorRT-LLM.", remedy)


def build_flags(options: Options, limits: Limits, family: str) -> list[str]:
    """All but the paths and the adapters."""
    fused = not options.strict and family != "chatglm1" if options.context_fmha == "auto" else options.context_fmha
    values = {
        **limits.plain(),
        "max_num_tokens": options.tokens_per_step(limits),
        "max_prompt_embedding_table_size": options.max_prompt_embedding_table_size,
        "gemm_plugin": options.gemm_plugin,
        "gpt_attention_plugin": options.gpt_attention_plugin,
        "context_fmha": "enable" if fused else "disable",
        "kv_cache_type": "paged" if options.paged_kv_cache else "continuous",
        "remove_input_padding": "enable" if options.remove_input_padding else "disable",
        "gather_context_logits": options.context_logits,
        **({} if fused else {"use_paged_context_fmha": "disable", "use_fp8_context_fmha": "disable"}),
        **options.build_flags,
    }
    flags: list[str] = []
    for name, value in values.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is not False:
            flags += [f"--{name}", str(value)]
    return flags


def llm_arguments(
    options: Options, limits: Limits, recipe: Quantization, lora: dict[str, Any] | None
) -> dict[str, Any]:
    """In the form of a `trtllm-serve` config. Every request must use exactly `max_beam_width` beams."""
    return {
        **limits.plain(),
        "max_beam_width": 1,
        "max_num_tokens": options.tokens_per_step(limits),
        "tensor_parallel_size": options.tensor_parallel,
        "pipeline_parallel_size": options.pipeline_parallel,
        "kv_cache_config": {"dtype": "fp8" if recipe.kv_cache == "fp8" else "auto"},
        # Version 1.2 cannot apply an adapter inside a CUDA graph.
        **({"lora_config": lora, "cuda_graph_config": None} if lora else {}),
        **options.llm_args,
    }
