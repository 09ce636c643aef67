"""From a model's files to a running model: new tokens, merged adapters, what trains, and 4-bit weights."""
