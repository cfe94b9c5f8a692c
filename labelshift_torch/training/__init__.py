"""The Lightning callback, and loss weighting for plain PyTorch loops."""
