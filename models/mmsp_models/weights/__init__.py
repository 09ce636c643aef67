"""Models on disk: finding, reading and saving them."""
