"""XLA:CPU: its client and flags, its own rules, and its own HLO passes."""
