"""After a failure, and only then: which file, which transform, and what to try."""
