"""Saves and loads a run."""
