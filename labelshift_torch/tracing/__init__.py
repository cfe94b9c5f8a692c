"""Watching the user's model and step, and leaving both as they were."""
