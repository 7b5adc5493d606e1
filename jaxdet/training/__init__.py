"""The step, the loop, and what a run stores."""
