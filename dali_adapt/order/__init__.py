"""Which rows come when, for which rank, and saving that. No I/O."""

from ..pickles import RELEASED_IN_ORDER

globals().update(RELEASED_IN_ORDER)
