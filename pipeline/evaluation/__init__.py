"""Goldens, fidelity, timing and the verdict."""
