format: int8_sq
