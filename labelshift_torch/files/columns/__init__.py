"""Which columns are scores, and of which classes. Nothing here depends on a file's format."""
