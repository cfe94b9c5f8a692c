"""From a class mix to decisions: expected performance, thresholds, prediction sets and groups."""
