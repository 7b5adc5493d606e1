"""Dataset writers, a module each. Each has `write(splits, folder)`, and says what it `LOSES`."""
