# @package _global_
# Qwen2.5-0.5B-Instruct as one GGUF file, with AWQ's integers as Q4_0.
defaults:
  - override /model: qwen2.5-0.5b
  - override /quantize: int4_awq
  - override /engine: llama_cpp

recipe: qwen-gguf
