"""What users call: collect statistics, estimate from them, and hold the result."""
