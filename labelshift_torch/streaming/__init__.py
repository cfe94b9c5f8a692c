"""Follow a class mix that moves over time."""
