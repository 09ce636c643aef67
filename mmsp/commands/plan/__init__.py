"""Predicts a run's memory and time without running it, and measures a cluster to do that well."""
