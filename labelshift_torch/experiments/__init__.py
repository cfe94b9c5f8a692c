"""Simulated shifts, data sets and the config-driven runner behind `labelshift run`."""

from .shifts import dirichlet, knock_out, long_tail, resample, tweak_one

__all__ = ["dirichlet", "knock_out", "long_tail", "resample", "tweak_one"]
