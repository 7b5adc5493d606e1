"""Other systems' files in; configs and variables out. Only the entry points import this."""
