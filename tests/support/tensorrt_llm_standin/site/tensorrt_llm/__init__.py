"""The stand-in's `tensorrt_llm`."""

import os

from tensorrt_llm._standin import VERSION, record_type, step
from tensorrt_llm.llmapi import LLM, SamplingParams

__all__ = ["LLM", "Mapping", "SamplingParams", "mpi_rank", "mpi_world_size"]
Mapping = record_type("Mapping", world_size=1, rank=0, tp_size=1, pp_size=1)
print(f"[TensorRT-LLM] stand-in for version {VERSION}")  # the real one greets on stdout too
step("import", {})


def mpi_rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def mpi_world_size():
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
