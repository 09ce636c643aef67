"""The training methods, one to a file. `base.py` says what a method is, and `commands/assembly` chooses one."""
