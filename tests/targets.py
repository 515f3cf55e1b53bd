"""The engines under the contract suite, and how near to their oracle each must come."""

from dataclasses import dataclass, field

from pipeline.engines import registry
from tests.zoo import engine_options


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
        return registry.engine(self.engine).takes(engine_options(self.engine, **self.options))

    def build(self, zoo, model, recipe=None, **more):
        return zoo.build(self.engine, model, recipe, **self.options | more)


TARGETS = {
    "openvino": EngineUnderTest("openvino"),
    # ggml looks GELU up in a 16-bit table, and its integer kernels round activations to 8 bits.
    "llama_cpp": EngineUnderTest("llama_cpp", logit_tolerance=5e-3, weights_kl=2e-3),
}
