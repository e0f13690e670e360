"""Getting bytes from a file, local or remote, and noticing that it has changed."""
