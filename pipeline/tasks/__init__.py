"""Task checks: the user's own files and lm-evaluation-harness, on any Runner."""
