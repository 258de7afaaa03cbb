"""Makes a loss's microbatches add up to its value on the whole batch."""
