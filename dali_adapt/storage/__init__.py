"""Getting bytes from a file, and noticing that it has changed."""
