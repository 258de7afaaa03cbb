"""Runs the user's code on tensors with no data."""
