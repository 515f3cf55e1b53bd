format: int4_awq
