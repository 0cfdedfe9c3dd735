"""`dynaxla.optimize`: ``torch.compile``, called as an expert would call it."""
