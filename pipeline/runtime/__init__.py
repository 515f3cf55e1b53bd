"""Runners, decoding and conversations."""
