"""The checks. Each looks at samples or workers and returns what it finds; none raises, warns or loads."""
