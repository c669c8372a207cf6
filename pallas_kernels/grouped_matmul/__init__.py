"""A mixture of experts as grouped matmuls, which read only the experts that are chosen."""
