"""Serves the page that shows how a config treats a row, a dataset and a step."""
