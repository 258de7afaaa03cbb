"""Tensor and expert parallelism, and the collectives that layers make."""
