"""What `mmsp score` and `mmsp compare` do with stored answers. Neither loads a model, or imports torch."""
