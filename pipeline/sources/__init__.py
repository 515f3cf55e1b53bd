"""The hub, local folders, and text and token files."""
