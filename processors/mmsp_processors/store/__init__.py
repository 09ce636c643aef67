"""Writes and reads the store: the preprocessed rows on disk, in the folder that `tokenized_path` names."""
