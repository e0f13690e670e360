"""Inner loops over plain arrays. Each has a NumPy form, and a compiled one in ``loops``."""
