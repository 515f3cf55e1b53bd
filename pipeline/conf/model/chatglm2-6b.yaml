source: zai-org/chatglm2-6b
