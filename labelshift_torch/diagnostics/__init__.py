"""Whether to trust an estimate: intervals, bounds and tests."""
