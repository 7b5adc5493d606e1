"""Darknet's files: a `.cfg` as a config, and `.weights` as variables, in and out."""
