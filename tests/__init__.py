"""Every test, sweep and fuzzer checks the Plan after each pass."""

from dynaxla.passes import pipeline

pipeline.always_verify = True
