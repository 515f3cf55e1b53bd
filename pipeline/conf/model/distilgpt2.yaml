source: distilbert/distilgpt2
