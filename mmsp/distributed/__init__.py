"""Starts the ranks of a run, and lets them find each other, communicate and end."""
