"""Computes attention to some earlier tokens: a sliding window, or the blocks that Qwen4's indexer selects."""
