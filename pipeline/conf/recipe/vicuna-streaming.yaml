# @package _global_
# Vicuna in an endless conversation with attention sinks. Try it with `enginesmith chat`.
defaults:
  - override /model: vicuna-7b
  - override /quantize: int8

recipe: vicuna-streaming

golden:
  conversation:
    source: conf/data/conversation.jsonl
    turns: 8
    max_new_tokens: 256
    cache: 1024
