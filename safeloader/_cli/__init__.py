"""The `safeloader` command."""
