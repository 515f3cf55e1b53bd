from tensorrt_llm._standin import RELEASE


class TorchLlmArgs:
    model_fields = {"sampler_type": None} if RELEASE < (1, 3) else {}
