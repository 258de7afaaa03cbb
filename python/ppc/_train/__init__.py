"""Runs a plan on this rank."""
