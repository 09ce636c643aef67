"""From a sample's tree to each rank's spans, and from spans to attention blocks. Pure functions."""
