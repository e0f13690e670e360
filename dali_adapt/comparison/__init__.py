"""Timing a loader beside the best DataLoader over the same data."""
