source: google/gemma-2-2b-it
