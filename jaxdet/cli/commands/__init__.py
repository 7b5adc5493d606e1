"""A module for each command, with `run(flags)`.

Only the one that runs is imported, so training never waits for pandas or Matplotlib. Results go to
standard output, and all else to standard error.
"""
