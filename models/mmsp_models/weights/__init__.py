"""Models and LoRA adapters on disk: finding, loading and saving them."""
