"""Turns the datasets into one rank's tensors for one micro-batch."""
