"""Putting β into a training step."""
