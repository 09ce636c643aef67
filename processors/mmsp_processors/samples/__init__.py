"""Tokenised rows, and the training samples with targets and rope positions that are made from them."""
