"""How much goes through the model in torch at once. The estimates of memory read these too."""

# By device. AWQ rounds every weight eleven times for each batch, so few large batches are much faster than many small.
CALIBRATION_TOKENS = {"cpu": 4096, "cuda": 16384}
RECORDING_TOKENS = 1024
GRADIENT_TOKENS = 2048
ROUNDED_WEIGHTS = 1 << 24  # by GPTQ
# Decoding reads every weight for each step, so a few prompts at once cost little more than one.
ANSWERED_PROMPTS = 4
