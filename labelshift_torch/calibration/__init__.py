"""Calibration maps, their fit, and correction for a new class mix."""
