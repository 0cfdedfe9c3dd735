"""JAX functions inside torch graphs, and torch modules inside JAX."""
