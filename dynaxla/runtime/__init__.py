"""Running a Plan: its segments, the ATen steps between them, and the weights that they read."""
