format: fp8
