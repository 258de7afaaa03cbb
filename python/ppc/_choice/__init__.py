"""Chooses the settings that are left as "auto"."""
