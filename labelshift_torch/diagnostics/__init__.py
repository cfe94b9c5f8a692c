"""Whether to trust an estimate: intervals, bounds, tests and the printed report."""
