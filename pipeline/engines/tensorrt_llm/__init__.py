"""TensorRT-LLM, driven through a worker process under its own interpreter."""
