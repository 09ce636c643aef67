"""Reads dataset files of any format, and converts their rows into conversations."""
