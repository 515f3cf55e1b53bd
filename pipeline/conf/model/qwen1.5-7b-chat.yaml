source: Qwen/Qwen1.5-7B-Chat
