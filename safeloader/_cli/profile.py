"""`safeloader profile` prints where a loader's time goes."""

from __future__ import annotations

import argparse
import os

from .inputs import find_data


def main(options: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from .._profile.api import profile, read_seconds  # `safeloader run` trains in this process.

    seconds = read_seconds(options.seconds)
    if os.path.isdir(options.target):
        raise ValueError(f"{options.target} is a folder: name a DataLoader, as file.py:name or module:name")
    result = profile(find_data(options.target), seconds)
    print(result, flush=True)
    if result.stages or result.rates:
        return 0
    return 2
