from tensorrt_llm._lora import LoraConfig
from tensorrt_llm._standin import RELEASE

__all__ = ["LoraConfig"]
# Late in 1.3 this became a shim for _torch/peft/lora/config.py. When it goes is not known, so the worst is assumed.
if RELEASE >= (1, 4):
    raise ModuleNotFoundError(f"No module named {__name__!r}")
