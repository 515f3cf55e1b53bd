source: zai-org/chatglm3-6b
