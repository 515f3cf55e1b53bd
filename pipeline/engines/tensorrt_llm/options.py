"""The `engine` settings of TensorRT-LLM. They are explained in `pipeline/conf/engine/tensorrt_llm.yaml`."""

from typing import Annotated, Any, Literal

from annotated_types import MinLen

from pipeline.engines.options import EngineOptions
from pipeline.limits import Limits
from pipeline.models.decoder import Model
from pipeline.records import Auto, Count, Dtype, Natural, Text

Backend = Literal["tensorrt", "pytorch"]
Command = Annotated[tuple[Text, ...], MinLen(1)]
Plugin = Dtype | Literal["auto", "disable"]
LAYOUT = "tensorrt_llm"
SERVE_CONFIG = "serve.yaml"


class Options(EngineOptions):
    backend: Backend | Auto
    command: Command
    tensor_parallel: Count
    pipeline_parallel: Count
    max_num_tokens: Count | Auto
    max_lora_rank: Count | Auto
    gemm_plugin: Plugin | Literal["fp8", "nvfp4"]
    gpt_attention_plugin: Plugin
    lora_plugin: Plugin
    context_fmha: bool | Auto
    paged_kv_cache: bool
    remove_input_padding: bool
    context_logits: bool
    max_prompt_embedding_table_size: Natural
    timing_cache: Text | None
    mpirun: Command
    build_flags: dict[str, bool | int | str]
    llm_args: dict[str, Any]

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def dtype_for(self, model: Model) -> Dtype:
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if model.dtype == "bfloat16" else "float16"

    def tokens_per_step(self, limits: Limits) -> int:
        if self.max_num_tokens != "auto":
            return self.max_num_tokens
        return max(limits.max_seq_len, min(8192, limits.max_batch_size * limits.max_input_len))


def cache_tokens(limits: Limits, beams: int) -> int:
    """Room for a full batch, in whole blocks and one to spare. Left alone, TensorRT-LLM takes 90% of the GPU."""
    block = 128
    return limits.max_batch_size * beams * (-(-limits.max_seq_len // block) + 1) * block
