"""Installs TensorRT-LLM, and checks an install. No stage runs any of this."""
