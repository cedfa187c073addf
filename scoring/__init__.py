"""Tokens, windows, batches, the model and per-token losses."""
