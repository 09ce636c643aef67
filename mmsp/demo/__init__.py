"""The demo: a tiny Qwen2.5-VL learns to name the colour of a shape that shows briefly in a clip."""
