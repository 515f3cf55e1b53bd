source: deepseek-ai/DeepSeek-V3
