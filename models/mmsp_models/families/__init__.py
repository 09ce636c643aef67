"""The model families that mmsp trains, by `model_type`."""
