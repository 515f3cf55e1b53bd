source: google/gemma-4-E2B-it
