"""The demo: a tiny Qwen2.5-VL learns which colour a shape in a clip has, or when it shows."""
