"""Tokenizers that transformers cannot load, by the `model_type` that ships them. `tokenizer_import.py` finds them."""
