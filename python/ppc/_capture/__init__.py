"""From PyTorch modules to a model."""
