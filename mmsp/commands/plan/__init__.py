"""Predicts a run without running it, and measures a cluster to do that well."""
