"""Matmuls with a weight matrix held as `[outputs, inputs]`."""
