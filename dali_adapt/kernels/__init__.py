"""Inner loops over plain arrays."""
