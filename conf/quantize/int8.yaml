format: int8
