from tensorrt_llm._standin import record_type

LoRARequest = record_type("LoRARequest")
