"""The references: what unmodified `transformers` and peft compute, and the files that Qwen publishes."""
