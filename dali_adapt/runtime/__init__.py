"""Threads, buffers, timing and facts of the machine. It imports nothing, to keep --help quick."""
