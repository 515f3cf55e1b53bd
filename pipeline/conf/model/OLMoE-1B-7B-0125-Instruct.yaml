source: allenai/OLMoE-1B-7B-0125-Instruct
