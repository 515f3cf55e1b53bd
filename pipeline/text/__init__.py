"""Text and tokens: tokenizers, chat templates, corpora and prompts."""
