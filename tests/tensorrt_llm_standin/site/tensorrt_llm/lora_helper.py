from tensorrt_llm._standin import record_type

LoraConfig = record_type("LoraConfig", max_lora_rank=64, swap_gate_up_proj_lora_b_weight=True)
