"""Executables on disk. Only `keys` and `fitness` import torch, so a cache is quick to list."""
