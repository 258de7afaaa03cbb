"""From an unmodified model to a running pipeline."""
