"""Trainers for code that is written for other libraries: `pytorch.py` and `flower.py`."""
