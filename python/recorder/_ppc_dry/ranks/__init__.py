"""Process groups that meet in the hub."""
