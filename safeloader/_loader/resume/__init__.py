"""Saving where a loader is in its epoch, and going on from there."""
