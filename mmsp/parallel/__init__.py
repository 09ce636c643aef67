"""Attention across ranks: layouts, blocks, kernels and modes. Knows no model and no dataset."""
