"""NVIDIA's GPUs: their flags, rules and HLO passes."""
