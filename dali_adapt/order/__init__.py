"""Which rows come when, for which rank, and saving that. No I/O."""

from .shuffle import Draw as Draw  # released pickles name it here
