"""What a scan keeps of unusual samples, in case they turn out to be odd: a picture, and the shard that one names."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any

from .._diagnose.sources import keyed_source
from .._workers.batch import LoadedBatch
from . import pictures
from .forms import Form
from .tally import Tally

_PICTURES_OF_A_KIND = 4
_PICTURES_OF_SHAPES = 24
_RARE = 200
_MOST_SOURCES = 20_000


class Examples:
    def __init__(self, stream: bool) -> None:
        self._stream = stream
        self._pictured: collections.Counter[Hashable] = collections.Counter()
        self._sources = 0

    def keep_unusual(
        self, batch: LoadedBatch, forms: list[Form | None], positions: Sequence[int], tally: Tally
    ) -> None:
        for form in dict.fromkeys(forms):
            if form is None or form.seen >= (_RARE if self._stream else _PICTURES_OF_A_KIND):
                continue
            for entry in (entry for entry, other in enumerate(forms) if other is form):
                form.seen += 1
                if form.seen <= _PICTURES_OF_A_KIND:
                    spare = self._pictured.total() < _PICTURES_OF_SHAPES
                    self.picture(form if spare else form.outline, batch.samples[entry], positions[entry], tally)
                if self._stream:
                    self._keep_shard(batch.samples[entry], positions[entry], tally)

    def _keep_shard(self, sample: Any, position: int, tally: Tally) -> None:
        shard = keyed_source(sample)
        if shard is not None and self._sources < _MOST_SOURCES:
            tally.sources[position] = shard
            self._sources += 1

    def picture(self, kind: Hashable, sample: Any, position: int, tally: Tally) -> None:
        if self._pictured[kind] < _PICTURES_OF_A_KIND and self._pictured.total() < 4 * _PICTURES_OF_SHAPES:
            self._pictured[kind] += 1
            try:
                if png := pictures.picture(sample):
                    tally.pictures[position] = png
            except ImportError:
                tally.notes = [pictures.NEEDS_PILLOW]
