"""The engines. Each is a folder with `options.py`, `build.py` and `runner.py`."""
