"""Token streams, and the trees with targets and rope positions that they are merged into."""
