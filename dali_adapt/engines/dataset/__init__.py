"""Ordinary Datasets: torch's own workers make their batches, which then join the backends."""
