"""Turns a model's files into a running model, with new tokens, merged adapters, frozen parts and 4-bit weights."""
