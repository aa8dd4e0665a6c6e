"""What a scan keeps of unusual samples, in case they turn out to be odd: a thumbnail, and the shard that one names."""

from __future__ import annotations

import collections
import io
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._core.arrays import as_numpy
from .._core.fields import ARRAYS, family, leaves
from .._core.user_code import may_fail
from .._diagnose.sources import keyed_source
from .._workers.batch import LoadedBatch
from .forms import ScannedForm
from .results import ScanResults

_NEEDS_PILLOW = "The HTML report shows thumbnails if Pillow is installed: pip install pillow"

_PICTURES_OF_A_KIND = 4
_PICTURES_BY_EXACT_SHAPE = 24  # After so many, shapes that differ only in height and width are one kind.
_MOST_PICTURES = 96
_SHARDS_OF_A_LAYOUT = 200
_MOST_SHARDS = 20_000

_THUMBNAIL_SIDE = 96  # pixels
_SMALLEST_SIDE = 4
_MOST_CHANNELS = 4
_NOT_FINITE = (255, 0, 255)  # magenta


class Examples:
    """Chooses, in one worker, the samples to keep something of, and puts that in the results."""

    def __init__(self, stream: bool) -> None:
        self._is_a_stream = stream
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
        pixels = _pixels_of_first_image(sample)
        if pixels is None:
            return
        try:
            results.pictures[position] = _as_png(pixels)
        except ImportError:
            results.notes = [_NEEDS_PILLOW]


def _pixels_of_first_image(sample: Any) -> np.ndarray[Any, Any] | None:
    """Return the RGB pixels of the sample's first field that looks like an image or a spectrogram."""
    with may_fail():  # An array of the user's that cannot be sliced or read, such as a sparse one, has no picture.
        for _, value in leaves(sample, bounded=True):
            image = _as_image(value)
            if image is not None:
                return _as_rgb(image)
    return None


def _as_image(value: Any) -> Any:
    """Return a view of height, width and channels, or None. Of a stack of images, it is the first."""
    if family(value) == "image":
        value = np.asarray(value)
    if not isinstance(value, ARRAYS) or value.ndim < 2 or 0 in value.shape:
        return None
    while value.ndim > 3:
        value = value[0]

    if value.ndim == 2:
        value = value[:, :, None]
    elif value.shape[0] <= _MOST_CHANNELS:
        value = _with_channels_last(value)
    elif value.shape[2] > _MOST_CHANNELS:  # Neither end holds colours, so it is a stack of planes.
        value = _with_channels_last(value[:1])

    if min(value.shape[:2]) < _SMALLEST_SIDE:
        return None
    return value


def _with_channels_last(image: Any) -> Any:
    return image.swapaxes(0, 1).swapaxes(1, 2)


def _as_rgb(image: Any) -> np.ndarray[Any, Any] | None:
    """Return the image as bytes of red, green and blue, thinned out to about twice the size of a thumbnail."""
    row_step, column_step = (max(1, size // (2 * _THUMBNAIL_SIDE)) for size in image.shape[:2])
    channels = 3 if image.shape[2] >= 3 else 1
    array = as_numpy(image[::row_step, ::column_step, :channels])
    if array is None:
        return None

    is_a_photo = array.dtype == np.uint8 and array.max() > 32  # Below that it is a mask, and would be all but black.
    if array.dtype.kind == "c":
        array = np.abs(array)
    values = array.astype(float)
    is_finite = np.isfinite(values)
    if is_a_photo or not is_finite.any():
        low, high = 0, 255
    else:
        low, high = values[is_finite].min(), values[is_finite].max()
    span = (high - low) or 1
    levels = (np.where(is_finite, values, low) - low) / span * 255
    pixels = np.broadcast_to(levels, (*levels.shape[:2], 3)).astype(np.uint8)
    pixels[~is_finite.all(axis=2)] = _NOT_FINITE
    return pixels


def _as_png(pixels: np.ndarray[Any, Any]) -> bytes:
    """Return a thumbnail. Raises `ImportError` if Pillow is not installed."""
    from PIL import Image

    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
