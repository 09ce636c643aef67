"""Turns dataset rows into token ids and pixels. This package knows nothing of ranks or model weights."""
