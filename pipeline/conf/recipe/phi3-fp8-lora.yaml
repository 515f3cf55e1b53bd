# @package _global_
# Phi-3-mini in FP8 on TensorRT-LLM, with a Russian LoRA adapter applied at run time. See docs/tensorrt-llm.md.
defaults:
  - override /model: phi3-mini
  - override /quantize: fp8
  - override /engine: tensorrt_llm

recipe: phi3-fp8-lora

quantize:
  kv_cache: fp8
  calib:
    source: hf://datasets/abisee/cnn_dailymail/3.0.0/train-*.parquet
    column: article
    size: 512
    length: 512

engine:
  dtype: float16
  gemm_plugin: auto
  lora_plugin: auto
  max_batch_size: 8
  max_input_len: 1024
  max_seq_len: 2048
  max_beam_width: 2

lora:
  sources: [sikoraaxd/Phi-3-mini-4k-instruct-ru-lora]
  mode: runtime
  tokenizer: adapter

golden:
  prompts: conf/data/prompts-russian.txt
  max_new_tokens: 500
