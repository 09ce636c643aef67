"""Chooses the kernels at start-up: the fastest of those that prove right on the device of every rank."""
