format: int4
