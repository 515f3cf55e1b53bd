"""The defaults and presets. A project finds them through `hydra.searchpath`."""
