"""Tensors that take no memory, and the operators on them."""
