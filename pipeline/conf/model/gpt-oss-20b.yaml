source: openai/gpt-oss-20b
