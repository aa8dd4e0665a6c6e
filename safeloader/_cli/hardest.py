"""The list of hard samples that each process of `safeloader run --track-samples` prints as it ends."""

from __future__ import annotations

import sys
import warnings
from typing import NamedTuple

from torch import nn

from .._core import log
from .._core.errors import SafeLoaderWarning
from .._core.findings import Finding, headline
from .._core.text import clean
from .._guard.api import Guard

SHOWN = 10  # samples for each model


class _Model(NamedTuple):
    name: str
    handle: Guard


class TrackedModels:
    """The handles of one process's models. They outlast the models, which are often gone when a script ends."""

    def __init__(self) -> None:
        self._models: list[_Model] = []
        self._rank = log.rank()  # The script may destroy its process group before it ends.

    def add(self, model: nn.Module, handle: Guard) -> None:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        self._models.append(_Model(clean(type(model).__name__), handle))

    def print_hardest(self) -> None:
        """Print each model's hardest samples, or why it has none."""
        lines = []
        for number, model in enumerate(self._models, 1):
            title = f"safeloader: the hardest samples for {model.name}"
            if len(self._models) > 1:
                title += f" (model {number} of {len(self._models)})"
            if self._rank is not None:
                title += f" on rank {self._rank}"
            lines.append(f"{title}:")
            lines.extend(f"  {line}" for line in _ranking(model.handle))
        sys.stderr.write("\n".join([*lines, ""]))  # One write keeps the lines of one rank together.
        sys.stderr.flush()


def _ranking(handle: Guard) -> list[str]:
    """Return a line for each hard sample, and for each warning of `hardest`, which the script may have silenced."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", SafeLoaderWarning)
        lines = [_line(finding) for finding in handle.hardest(SHOWN)]
    for warning in caught:
        lines.extend(str(warning.message).splitlines())
    return lines


def _line(finding: Finding) -> str:
    """Return a sample's line. The index in a random split says little without that in the dataset inside it."""
    if finding.inner is None:
        return headline(finding)
    return f"{headline(finding)}; it is {clean(finding.inner)}"
