"""Attention across ranks: what a layer calls, the modes that move keys, and the kernels that compute."""
