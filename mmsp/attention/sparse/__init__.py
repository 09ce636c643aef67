"""Attention to some of the earlier tokens: a sliding window, or the blocks that Qwen4's indexer selects."""
