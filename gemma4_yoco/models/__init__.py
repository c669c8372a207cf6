"""The models: their config, their layers, a file for each family, and the forward pass."""
