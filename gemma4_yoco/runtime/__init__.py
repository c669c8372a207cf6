"""JAX plumbing that knows no model: devices, compilation and dispatch."""
