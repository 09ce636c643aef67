"""Defines tokenised rows, and makes training samples with targets and rope positions from them."""
