"""The 64-bit hash that every fingerprint of a scan is made with."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable


def digest(parts: Iterable[bytes]) -> int:
    """Return a fingerprint of the bytes. It is never 0."""
    hashed = hashlib.blake2b(digest_size=8)
    for part in parts:
        hashed.update(part)
    return int.from_bytes(hashed.digest(), "little") or 1
