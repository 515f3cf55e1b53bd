# Every setting and its default. The folders beside this file hold the presets, which add to it or change it.

model:
  name: auto # of the golden folder; auto is the preset's name, or else the last part of the source
  source: ??? # a hub id or a folder; in conf/config.yaml, choose `model: null` among the defaults too
  revision: main # a branch, tag or commit, in quotes; resolved once, in artifacts/specs/revisions.json
  trust_remote_code: false # needs a revision other than main
  prompt_template: null # replaces the chat template: vicuna, chatml, a text around {input_text}, or Jinja
  template_vars: null # for the chat template, such as {enable_thinking: false}
  end_tokens: [] # ids that end an answer, besides those that the model's files name

quantize:
  group_size: auto # for 4-bit integers; auto is the largest of 128, 64 and 32 that fits
  kv_cache: none # or fp8
  head: auto # none, int8, int4 or fp8; auto is int8 for integer weights, where the engine takes it, except in GPT-2
  exclude: [] # linear layers to leave alone, such as model.layers.0.mlp.down_proj or "*.o_proj"
  max_mb: null # for quantize=auto: the closest model whose engine has at most so many MB
  max_kl: null # for quantize=auto: the smallest model that close; with neither, the size is that of int4
  device: auto # cpu or cuda
  calib:
    source: conf/data/calibration.jsonl # text, JSON Lines, or hf://datasets/<owner>/<name>/<files>
    column: text
    size: auto # samples; auto is as many as the method wants, or as the text has
    length: auto # tokens in each; auto is what the method wants

engine:
  max_batch_size: 4
  max_input_len: auto # max_seq_len - 1
  max_seq_len: auto # 2048, or less if the model takes less
  max_beam_width: 4
  dtype: auto # float32 is strict precision: it also switches off every lossy shortcut
  threads: auto # on a CPU; auto is the choice of the engine, on the machine that runs it

lora:
  sources: [] # hub ids (with @revision if you like) or folders
  mode: runtime # or merged, before quantization
  tokenizer: model # or adapter: use the tokenizer of the first adapter

reference:
  enabled: true # false skips fidelity, for a model that transformers cannot run
  dtype: float32
  device: auto

golden:
  prompts: conf/data/prompts.txt # one prompt a line, JSON Lines, or token rows in .csv or .npy
  chat_template: auto # true or false; auto uses it if the model has one
  max_new_tokens: 32
  cases: [[1, 1], [2, 1], [1, 2]] # batch size, beam width
  temperature: 1.0
  top_k: 1 # 1 is greedy, 0 is off
  top_p: 0.0 # 0 is off
  length_penalty: 1.0
  repetition_penalty: 1.0
  seed: 0
  conversation:
    source: null # JSON Lines with `turns`, replayed as one endless conversation
    turns: 8
    max_new_tokens: 64
    cache: 256 # tokens kept
    sinks: 4

evaluate:
  source: conf/data/evaluation.jsonl
  column: text
  size: 8 # windows
  length: 256 # tokens in each
  far_length: auto # tokens in the one long window; auto is as many as the engine takes, and 0 is none

tasks:
  sources: [] # task files such as conf/data/support.jsonl, or lm-evaluation-harness's task names or YAML files
  limit: null # at most so many samples of each task, drawn with a fixed seed
  max_new_tokens: auto # of an answer; auto is a harness task's own limit, and otherwise 256

benchmark:
  batch_size: 1
  prompt_tokens: 128
  new_tokens: 32
  repeats: 3
  baseline: true # time transformers too

gate: # a number, null for no check, or auto for the measured default of the format and engine
  max_total_kl: auto
  min_total_top1: auto
  max_engine_kl: auto
  max_task_drop: auto # of any task's score, as a share of 1; auto is 0.05
  min_speedup: null # decode rate over that of transformers
  require_approved: false # true fails a build to which no approved goldens apply

resources:
  max_memory_gb: auto # for the stages that run the model in torch; auto follows the machine and its container

vars: null # values of your own, to use elsewhere by interpolation
