"""`dynaxla.warmup`: the calls that compile all that a range of sizes needs."""
