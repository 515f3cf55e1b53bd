source: microsoft/Phi-3-mini-4k-instruct
