"""Input checks, class names, mergeable sums and rows, and storage: torch only."""
