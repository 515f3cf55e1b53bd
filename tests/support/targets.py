"""The engines under the contract suite, and how near to their oracle each must come."""

import os
import re
from dataclasses import dataclass, field, replace

import pytest
import torch

from pipeline.engines import registry
from pipeline.engines.tensorrt_llm.families import SINCE_1_3
from pipeline.errors import UnsupportedError
from pipeline.files import read_json
from tests.support import eager_aoti, tensorrt_llm_standin
from tests.support.zoo import engine_options

REAL_TENSORRT_LLM = os.environ.get("TEST_TENSORRT_LLM") == "real"
_COMPILED = ("llama", "qwen2", "qwen3", "phi3", "gpt2", "chatglm", "smollm3")


@dataclass(frozen=True)
class EngineUnderTest:
    engine: str
    options: dict = field(default_factory=dict)
    # Largest logit difference from transformers at quantize=none. Logits here have a spread of about 1.2.
    logit_tolerance: float = 2e-3
    # Largest KL from the simulated checkpoint, for formats that round weights only, and activations too.
    weights_kl: float = 1e-4
    activations_kl: float = 5e-3

    @property
    def takes(self):
        return registry.engine(self.engine).capabilities_with(engine_options(self.engine, **self.options))

    def build(self, zoo, model, recipe=None, **more):
        return zoo.build(self.engine, model, recipe, **self.options | more)


class AotiUnderTest(EngineUnderTest):
    """On a CPU, only some families are compiled, unless TEST_AOTI=compiled asks for all."""

    def build(self, zoo, model, recipe=None, **more):
        compiled = os.environ.get("TEST_AOTI") == "compiled" or torch.cuda.is_available()
        if compiled or read_json(model / "config.json")["model_type"] in _COMPILED:
            return super().build(zoo, model, recipe, **more)
        with eager_aoti.building():
            return super().build(zoo, model, recipe, **more)


class TensorRtLlmUnderTest(EngineUnderTest):
    """Runs on the stand-in, unless TEST_TENSORRT_LLM=real asks for the install that `engine.command` names."""

    def build(self, zoo, model, recipe=None, **more):
        name = recipe.format if recipe else "none"
        if not REAL_TENSORRT_LLM:
            needs = {"sm": 120} if name == "nvfp4" else {}
            if read_json(model / "config.json")["model_type"] in SINCE_1_3:
                needs["version"] = "1.3.0"
            more["command"] = tensorrt_llm_standin.command(**needs)
        if recipe:  # its quantized kernels take neither float32 nor groups of 32
            more["dtype"] = "float16"
            recipe = replace(recipe, group_size=recipe.group_size and (128 if name == "w4a8_awq" else 64))
        if REAL_TENSORRT_LLM and (missing := registry.engine(self.engine).missing(engine_options(self.engine))):
            pytest.fail(f"{missing[0].problem} {missing[0].remedy}", pytrace=False)  # a skip would look like success
        try:
            return super().build(zoo, model, recipe, timing_cache=None, **more)
        except UnsupportedError as error:
            if re.search(
                "makers' code|no class for|at run time to|does not take quantize|needs SM|groups of 128 do not divide",
                error.problem,
            ):
                pytest.skip(error.problem)
            raise


TARGETS = {
    "openvino": EngineUnderTest("openvino"),
    "openvino.stateful": EngineUnderTest("openvino", {"paged_attention": False}),
    "aoti": AotiUnderTest("aoti"),
    # ggml looks GELU up in a 16-bit table, and its integer kernels round activations to 8 bits.
    "llama_cpp": EngineUnderTest("llama_cpp", logit_tolerance=5e-3, weights_kl=2e-3),
    "tensorrt_llm.tensorrt": TensorRtLlmUnderTest(
        "tensorrt_llm", {"backend": "tensorrt", "max_prompt_embedding_table_size": 12}
    ),
    # The pytorch backend has no float32. In its real 16-bit arithmetic, two beams that nearly tie may change places.
    "tensorrt_llm.pytorch": TensorRtLlmUnderTest(
        "tensorrt_llm",
        {"backend": "pytorch", "dtype": "float16"},
        **({"logit_tolerance": 5e-2, "weights_kl": 5e-3, "activations_kl": 5e-2} if REAL_TENSORRT_LLM else {}),
    ),
}
