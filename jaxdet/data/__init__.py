"""Datasets, augmentations and the loader. Nothing here knows a detector."""
