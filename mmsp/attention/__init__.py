"""Computes attention across ranks. Layers call the mixers, the modes move keys, and the kernels compute."""
