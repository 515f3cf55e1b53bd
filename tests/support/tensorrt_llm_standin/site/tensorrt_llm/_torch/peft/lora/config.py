from tensorrt_llm._lora import LoraConfig
from tensorrt_llm._standin import RELEASE

__all__ = ["LoraConfig"]
if RELEASE < (1, 3):
    raise ModuleNotFoundError(f"No module named {__name__!r}")
