"""What is derived from weights, and how to tell that it is still right."""
