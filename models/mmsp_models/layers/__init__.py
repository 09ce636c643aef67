"""Calls the parts of stock layers with less work and memory. Tensors keep their names."""
