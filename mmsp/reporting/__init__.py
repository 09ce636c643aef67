"""What a run tells its user: notices, the log, trackers and summaries."""
