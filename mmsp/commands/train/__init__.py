"""What `mmsp train` does before the first step: it finds the run, checks it, and loads its models."""
