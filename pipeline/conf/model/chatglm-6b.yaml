source: zai-org/chatglm-6b
revision: "v1.1.0" # earlier ones still have image tokens
