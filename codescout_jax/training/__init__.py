"""A run's story: put it together, loop over its stages, and tell how it goes."""
