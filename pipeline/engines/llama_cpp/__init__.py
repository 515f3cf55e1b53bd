"""llama.cpp: one GGUF file that stands alone, run on the CPU."""
