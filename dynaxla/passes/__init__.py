"""From Plan to Plan, one pass per file; `pipeline` has their order."""
