"""The values of `sequence_parallel_mode`."""
