"""From sums per answer to a loss."""
