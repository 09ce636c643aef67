"""From the datasets to one rank's tensors for one micro-batch."""
