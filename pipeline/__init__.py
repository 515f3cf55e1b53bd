"""Enginesmith: `make` for LLM inference engines."""
