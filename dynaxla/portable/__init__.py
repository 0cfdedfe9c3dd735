"""From a torch function to plain StableHLO, which `export` and `to_jax` share."""
