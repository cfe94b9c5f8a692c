"""What to do when more than the class mix has changed: align, fall back, or use target labels."""
