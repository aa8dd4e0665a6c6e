"""What a scan keeps of unusual samples, in case they turn out to be odd: a thumbnail, and the shard that one names."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from .._core.fields import leaves
from .._core.user_code import may_fail
from .._diagnose.sources import keyed_source
from .._schema.field_kinds import kinds_of
from .._workers.batch import LoadedBatch
from .forms import ScannedForm
from .inputs import ScanSettings
from .results import ScanResults

if TYPE_CHECKING:
    from .._show.content import Normalization

_NEEDS_PILLOW = "The HTML report shows thumbnails if Pillow is installed: pip install pillow"

_PICTURES_OF_A_KIND = 4
_PICTURES_BY_EXACT_SHAPE = 24  # After so many, shapes that differ only in height and width are one kind.
_MOST_PICTURES = 96
_SHARDS_OF_A_LAYOUT = 200
_MOST_SHARDS = 20_000

_THUMBNAIL_SIDE = 96  # pixels


class Examples:
    """Chooses, in one worker, the samples to keep something of, and puts that in the results."""

    def __init__(self, settings: ScanSettings) -> None:
        self._settings = settings
        self._is_a_stream = settings.stream
        self._pictures_by_kind: collections.Counter[Hashable] = collections.Counter()
        self._shards = 0

    def keep_unusual(
        self, batch: LoadedBatch, forms: list[ScannedForm | None], positions: Sequence[int], results: ScanResults
    ) -> None:
        """Keep something of the first few samples of each layout. `forms` has the layout of each of the batch's."""
        enough = _SHARDS_OF_A_LAYOUT if self._is_a_stream else _PICTURES_OF_A_KIND
        for form in dict.fromkeys(forms):
            if form is None or form.seen >= enough:
                continue
            for sample, its_form, position in zip(batch.samples, forms, positions):
                if its_form is form:
                    self._keep(sample, form, position, results)

    def _keep(self, sample: Any, form: ScannedForm, position: int, results: ScanResults) -> None:
        form.seen += 1
        if form.seen <= _PICTURES_OF_A_KIND:
            if self._pictures_by_kind.total() < _PICTURES_BY_EXACT_SHAPE:
                self.picture(form, sample, position, results)
            else:
                self.picture(form.outline, sample, position, results)
        if self._is_a_stream and self._shards < _MOST_SHARDS:  # A stream cannot be read again to find its shards.
            shard = keyed_source(sample)
            if shard is not None:
                results.sources[position] = shard
                self._shards += 1

    def picture(self, kind: Hashable, sample: Any, position: int, results: ScanResults) -> None:
        """Keep a thumbnail of the sample, unless there are enough of this `kind`, which is a layout or a fault."""
        if self._pictures_by_kind[kind] >= _PICTURES_OF_A_KIND or self._pictures_by_kind.total() >= _MOST_PICTURES:
            return
        self._pictures_by_kind[kind] += 1
        try:
            png = self._thumbnail(sample)
        except ImportError:
            results.notes = [_NEEDS_PILLOW]
            return
        if png is not None:
            results.pictures[position] = png

    def _thumbnail(self, sample: Any) -> bytes | None:
        """Return the first picture that `show` would draw of a sample. Raises `ImportError` if that needs Pillow."""
        fields, kinds = {}, {}
        with may_fail():  # A container or an array of the user's may refuse to be read.
            fields = dict(leaves(sample, bounded=True))
            kinds = kinds_of(fields, self._settings.options.spec)
        kinds = {path: kind for path, kind in kinds.items() if kind.name not in ("tokens", "columns")}
        if not kinds:
            return None

        # A program that only trains imports this module too, and has no use for these.
        from .._show.content import Context
        from .._show.drawing import thumbnail_of

        return thumbnail_of(fields, Context(kinds, self._normalizations), _THUMBNAIL_SIDE)

    @functools.cached_property
    def _normalizations(self) -> tuple[Normalization, ...]:
        from .._show.dataset_facts import normalizations_held_by

        return normalizations_held_by(self._settings.dataset)
