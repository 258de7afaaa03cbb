"""What a pass costs, in time and in bytes."""
