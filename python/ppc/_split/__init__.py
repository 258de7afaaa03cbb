"""Cuts a whole model into layers, each of which runs the model's own `forward`."""
