"""``dali-adapt inspect``: what some data holds, and the Python that loads it."""
