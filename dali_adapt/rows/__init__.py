"""Rows in memory: dense, ragged and nested, and their types."""
