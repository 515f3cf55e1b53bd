"""The quantized checkpoint: its record, its reader and its simulation."""
