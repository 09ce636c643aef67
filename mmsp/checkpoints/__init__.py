"""What a run stores in `output_dir`, and how that is resumed and exported."""
