model:
  name: auto
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: main
  trust_remote_code: false
  prompt_template: null
  template_vars: null
  end_tokens: []
quantize:
  group_size: auto
  kv_cache: none
  head: auto
  exclude: []
  max_mb: null
  max_kl: null
  device: auto
  calib:
    source: conf/data/calibration.jsonl
    column: text
    size: auto
    length: auto
  format: int8
engine:
  max_batch_size: 4
  max_input_len: auto
  max_seq_len: auto
  max_beam_width: 4
  dtype: auto
  threads: auto
  name: openvino
  kv_cache_precision: auto
  activation_group_size: 0
  compute: f32
  paged_attention: auto
lora:
  sources: []
  mode: runtime
  tokenizer: model
reference:
  enabled: true
  dtype: float32
  device: auto
golden:
  prompts: conf/data/prompts.txt
  chat_template: auto
  max_new_tokens: 32
  cases:
  - - 1
    - 1
  - - 2
    - 1
  - - 1
    - 2
  temperature: 1.0
  top_k: 1
  top_p: 0.0
  length_penalty: 1.0
  repetition_penalty: 1.0
  seed: 0
  conversation:
    source: null
    turns: 8
    max_new_tokens: 64
    cache: 256
    sinks: 4
evaluate:
  source: conf/data/evaluation.jsonl
  column: text
  size: 8
  length: 256
  far_length: auto
tasks:
  sources: []
  limit: null
  max_new_tokens: auto
benchmark:
  batch_size: 1
  prompt_tokens: 128
  new_tokens: 32
  repeats: 3
  baseline: true
gate:
  max_total_kl: auto
  min_total_top1: auto
  max_engine_kl: auto
  max_task_drop: auto
  min_speedup: null
  require_approved: false
resources:
  max_memory_gb: auto
vars: null
version: 2
recipe: none
