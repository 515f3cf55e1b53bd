source: Qwen/Qwen3-30B-A3B
