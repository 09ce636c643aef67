"""LoRA and DoRA: where they go in a model, their files, and merging them."""
