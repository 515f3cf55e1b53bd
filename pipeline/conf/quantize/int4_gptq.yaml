format: int4_gptq
