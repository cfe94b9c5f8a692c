"""Input checks, mergeable sums and rows, solvers, calibration and correction: torch only."""
