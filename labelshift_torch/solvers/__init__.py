"""Optimisation over the simplex: quadratic programs, least squares and mixture likelihoods."""
