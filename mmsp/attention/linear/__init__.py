"""Computes linear attention across ranks: the gated delta rule, with the short convolution before it."""
