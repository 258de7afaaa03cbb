"""Cuts a whole model into layers."""
