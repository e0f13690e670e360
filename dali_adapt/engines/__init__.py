"""Turning an epoch's row numbers into batches, ahead of the loop."""
