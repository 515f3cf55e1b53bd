format: w4a8_awq
