source: HuggingFaceTB/SmolLM3-3B
