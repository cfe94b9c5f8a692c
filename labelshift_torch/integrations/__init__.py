"""Lightning and Transformers. Nothing else in the package, but its studies, imports either."""
