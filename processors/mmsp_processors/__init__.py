"""From dataset rows to token streams and pixels. Knows no ranks and no model weights."""
