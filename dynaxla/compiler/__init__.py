"""Getting executables: buckets, the caches and XLA."""
