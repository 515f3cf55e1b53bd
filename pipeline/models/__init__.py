"""Model families, loading, tokenizers, LoRA and checkpoints."""
