"""Readers: a dataset's rows by number, as the loader asks for them."""
