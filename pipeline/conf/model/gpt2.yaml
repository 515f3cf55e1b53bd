source: openai-community/gpt2
