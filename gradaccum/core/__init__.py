"""The machinery under `gradient.py`."""
