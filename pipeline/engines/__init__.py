"""The engines. Each is a folder with `engine.py`, `build.py` and `runner.py`."""
