"""The checks of a batch of tokens, after its collate."""

from __future__ import annotations

from typing import Any

from .._core.options import Options


def watch_tokens(options: Options, collate: Any, most_samples: float) -> None:
    """Return the check of a loader's batches of tokens, or None if it has nothing to look for."""
    return None
