"""Every test, sweep and fuzzer checks the Plan after each pass."""

import gc

from dynaxla.passes import pipeline

pipeline.always_verify = True
# Tracing makes objects by the million, and at its default pace the collector slows every test.
gc.set_threshold(100_000, 20, 50)
