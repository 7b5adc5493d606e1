"""Dataset formats, a module each. A module's `read` gives a `Source`."""
