"""One file for each family of estimators, behind `base.Estimator` and `names.METHODS`."""
