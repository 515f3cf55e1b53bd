format: nvfp4
