"""The forms of rules that only XLA:GPU has."""
