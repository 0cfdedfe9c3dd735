"""NVIDIA's GPUs: the client, the order of streams, and the rules and HLO passes for them."""
