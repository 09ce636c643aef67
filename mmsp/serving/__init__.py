"""Brings mmsp's models, and the frames that they were trained on, to other programs."""
