"""The checks on the data, and their table. Each returns what it finds, and none raises, warns or loads a sample."""
