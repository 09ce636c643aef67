"""Reads what is written for ms-swift. `table.py` says what becomes of each of its names."""
