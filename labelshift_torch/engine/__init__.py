"""The `Reweighter`, and the passes over loaders that feed it. It knows no Trainer."""
