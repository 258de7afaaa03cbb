"""Weights in and out, in the folders of Hugging Face: each rank reads and writes only its own."""
