"""Makes any build of PyTorch answer as if it had GPUs."""
