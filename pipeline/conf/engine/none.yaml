name: none # only a checkpoint, as vLLM and SGLang read it
