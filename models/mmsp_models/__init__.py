"""Wraps stock `transformers` models: their families, layers and weights on disk. It knows no ranks or datasets."""
