"""What `mmsp predict` and `mmsp chat` do, and the parts of generation that a config calls for."""
