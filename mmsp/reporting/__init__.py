"""Tells the user about a run, in notices, the log, trackers and summaries."""
