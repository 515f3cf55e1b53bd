# @package _global_
# Goldens for ChatGLM2-6B in float16 on TensorRT-LLM, which reads it through the makers' code.
# Read that code at one commit, and pin it: -S "model.revision='<commit>'".
defaults:
  - override /model: chatglm2-6b
  - override /quantize: none
  - override /engine: tensorrt_llm

recipe: chatglm2-6b

model:
  trust_remote_code: true

engine:
  backend: tensorrt
  dtype: float16
  max_batch_size: 2
  max_input_len: 1024
  max_seq_len: 2048
  max_beam_width: 2

golden:
  prompts: conf/data/prompts-chinese-english.txt
  max_new_tokens: 128
  cases: [[1, 1], [2, 1], [1, 2]]
