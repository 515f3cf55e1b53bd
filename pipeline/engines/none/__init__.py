"""No engine: a checkpoint for vLLM and SGLang, judged as PyTorch simulates it."""
