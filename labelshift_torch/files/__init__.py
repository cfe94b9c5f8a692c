"""Saved model outputs: read in chunks, estimate from them, and write corrected predictions."""
