"""Puts LoRA and DoRA into a model, reads and writes their files, and merges them."""
