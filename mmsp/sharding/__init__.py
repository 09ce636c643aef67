"""Turns a sample's tree into each rank's spans, and spans into attention blocks. The functions are pure."""
