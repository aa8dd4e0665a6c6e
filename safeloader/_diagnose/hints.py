"""Help lines for common mistakes. Each is offered only where the evidence fits it."""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

from .._core.datasets import holdings, length
from .._core.faults import Fault
from .._core.fields import value_at
from .._core.text import shape_text
from .._schema.values import as_numpy
from .patterns import Tail
from .sources import frames_of

Shape = tuple[int, ...]
Wanted = tuple[int | str, ...]  # a name stands for any size

_LARGEST_USUAL_CLASS = 32  # an array with no larger value may as well be a map of classes
_MODES_NOT_TO_SCALE = {"P": "a palette image", "F": "a float image", "I": "a 32-bit image", "I;16": "a 16-bit image"}


class Case(NamedTuple):
    fault: Fault
    dataset: Any  # the innermost one, or None
    key: Any  # the sample's key in that dataset, or None
    sample: Any  # or None
    batch_size: int | None


def fits(shape: Shape, wanted: Wanted) -> bool:
    return len(shape) == len(wanted) and all(isinstance(want, str) or want == size for size, want in zip(shape, wanted))


def _batch_axis_in_schema(case: Case, got: Shape, wanted: Wanted) -> str | None:
    batch = wanted[:1] in (("B",), ("N",), ("batch",), ("batch_size",)) or (wanted[:1] == (case.batch_size,) != (1,))
    if case.fault.finding.check == "schema" and batch and fits(got, wanted[1:]):
        return f'a schema describes one sample, without the batch axis: write "{shape_text(wanted[1:])}"'
    return None


def _window_off_the_end(case: Case, got: Shape, wanted: Wanted) -> str | None:
    """A window that starts at its index and ends with the data: its index and its rows add up to `__len__`."""
    if type(case.key) is not int or len(got) != len(wanted):
        return None
    short = [(size, want) for size, want in zip(got, wanted) if isinstance(want, int) and size != want]
    claimed = length(case.dataset)
    if len(short) != 1 or not claimed or not 1 < short[0][0] == claimed - case.key < short[0][1] < claimed:
        return None
    return Tail(claimed - short[0][1] + 1, claimed, short[0][1]).advice(case.dataset)


def _missing_channel(case: Case, got: Shape, wanted: Wanted) -> str | None:
    if got and wanted[:1] in ((1,), ("C",), ("_",), ("channels",)) and fits(got, wanted[1:]):
        return "the channel axis is missing: return x[None] (or x.unsqueeze(0)) from __getitem__, and use in_channels=1"
    return None


def _channels_last(case: Case, got: Shape, wanted: Wanted) -> str | None:
    if len(got) == 3 and wanted[:1] == got[-1:] and got[-1] <= 4 and fits((got[-1], *got[:-1]), wanted):
        return "the channels are last: return x.permute(2, 0, 1) for a tensor, or x.transpose(2, 0, 1) for an array"
    return None


def _values_of(case: Case) -> np.ndarray[Any, Any] | None:
    """The numbers of the field at fault, if the sample is at hand."""
    if case.sample is None or case.fault.got is None or case.fault.got.shape is None:
        return None
    return as_numpy(value_at(case.sample, case.fault.path))


def _not_a_tensor_yet(case: Case) -> str | None:
    got = case.fault.got
    if case.fault.aspect != "type" or got is None or got.kind != "image":
        return None
    if got.dtype in _MODES_NOT_TO_SCALE:
        what = _MODES_NOT_TO_SCALE[got.dtype]
        return f"return np.array(image), which keeps the values of {what} as they are"
    advice = (
        "end the transforms with ToTensor() (in torchvision's v2: ToImage() and ToDtype(torch.float32, scale=True))"
    )
    if got.dtype == "L":
        return f"{advice}. That divides by 255, so for a mask return np.array(image)"
    return advice


def _unscaled_pixels(case: Case) -> str | None:
    got = case.fault.got
    if case.fault.wanted_ranges != ((0, 1),) or got is None or len(got.shape or ()) < 2:
        return None
    values = _values_of(case)
    if values is None or not (values.min() >= 0 and 2 < values.max() <= 255):
        return None
    distinct = set(np.unique(values).tolist())
    if distinct == {0, 1, 255}:
        return "255 may mark pixels that the loss is to ignore: if so, allow it in the schema"
    if distinct <= {0, 255}:
        return "this looks like a mask saved as 0 and 255: if 255 is the object, and no label to ignore, use mask > 0"
    if (got.dtype or "").startswith("float") and values.max() > _LARGEST_USUAL_CLASS:
        return "these look like pixels in 0..255: divide by 255. ToTensor does so only for uint8 input, not for floats"
    return None


def _negative_stride(case: Case) -> str | None:
    if case.fault.aspect == "stride":
        return "a flip such as x[::-1] or np.flip gives a negative stride: return x.copy()"
    return None


def _object_array(case: Case) -> str | None:
    if case.fault.got is not None and case.fault.got.dtype == "object":
        return (
            "give the array a numeric dtype: columns of mixed types need table.to_numpy(np.float32). "
            "That keeps 7 digits, so return ids and timestamps apart"
        )
    return None


def _dtype(case: Case) -> str | None:
    expected = case.fault.wanted_dtype
    if expected is None:
        return None
    dtype = {"float": "float32", "int": "int64", "complex": "complex64"}.get(expected, expected)
    cast = f'cast it in __getitem__: x.to(torch.{dtype}) for a tensor, np.asarray(x, dtype="{dtype}") otherwise'
    got = case.fault.got.dtype if case.fault.got is not None else None
    if got in ("uint8", "uint16") and "float" in dtype:
        return f"{cast}. If these are pixels, also scale them as the others are"
    keeps = _cast_keeps_values(got, dtype, _values_of(case))
    if keeps is None:
        return f"if its {got} values all fit into {dtype}, {cast}. If not, rescale or round them first"
    if not keeps:
        return f"a cast to {dtype} would change its {got} values: rescale or round them first, or keep {got} for all"
    return cast


def _cast_keeps_values(got: str | None, wanted: str, values: np.ndarray[Any, Any] | None) -> bool | None:
    """None if that depends on values that are not at hand. A float may lose its last digits to another float."""
    if got not in np.sctypeDict or wanted not in np.sctypeDict:
        return None
    if np.can_cast(got, wanted):
        return True
    if values is None:
        return True if (got, wanted) == ("float64", "float32") else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the very overflow that is looked for
        cast = values.astype(wanted)
    if values.dtype.kind == cast.dtype.kind == "f":
        return np.array_equal(np.isfinite(values), np.isfinite(cast))
    return np.array_equal(cast, values)


def _none(case: Case) -> str | None:
    if case.fault.got is None or case.fault.got.kind != "None":
        return None
    if case.fault.path:
        return "use a placeholder such as -1 or an empty string, or pass a collate_fn that handles None"
    return 'is an error swallowed, or a return missing? To skip bad samples, let it raise and pass on_error="replace"'


def _unknown_object(case: Case) -> str | None:
    got = case.fault.got
    is_unknown = got and got.kind not in ("None", "image", "ndarray") and got.keys is None
    if case.fault.finding.check == "collate" and case.fault.aspect == "type" and is_unknown:
        return "convert it to a tensor, number or string in __getitem__, or pass a collate_fn that handles it"
    return None


def _mixed_types(case: Case) -> str | None:
    got = case.fault.got
    if case.fault.finding.check == "mismatch" and case.fault.aspect == "type" and got and got.keys is None:
        return "return the same type for this field from every sample"
    return None


def _stop_iteration(case: Case) -> str | None:
    if isinstance(case.fault.error, StopIteration):
        return "a next() found nothing; DataLoader would take this StopIteration for the end of the epoch, in silence"
    return None


def _filtered_table(case: Case) -> str | None:
    error, pandas = case.fault.error, sys.modules.get("pandas")
    if not isinstance(error, KeyError) or pandas is None or not error.args or not hasattr(error.args[0], "__index__"):
        return None
    if not any(frame.f_globals.get("__name__", "").startswith("pandas.") for frame in frames_of(error)):
        return None
    for name, _, table in holdings(case.dataset):
        is_table = isinstance(table, (pandas.DataFrame, pandas.Series)) and table is not case.dataset
        if is_table and 0 <= error.args[0] < len(table) and error.args[0] not in table.index:
            return (
                f"{name} has no row labelled {error.args[0]}, as happens after filtering or splitting: "
                "call .reset_index(drop=True) on it, or look rows up with .iloc[i]"
            )
    return None


# The first that fits is given. Those of a shape get the one that a field has and the one that it should have.
_SHAPE_HINTS = (_batch_axis_in_schema, _missing_channel, _channels_last, _window_off_the_end)
_HINTS = (
    _not_a_tensor_yet,
    _unscaled_pixels,
    _negative_stride,
    _object_array,
    _dtype,
    _none,
    _unknown_object,
    _mixed_types,
    _stop_iteration,
    _filtered_table,
)


def hint_for(case: Case) -> str | None:
    got, wanted = case.fault.got and case.fault.got.shape, case.fault.wanted_shape
    if case.fault.aspect == "shape" and got is not None and wanted is not None and "..." not in wanted:
        for shape_hint in _SHAPE_HINTS:
            if line := shape_hint(case, got, wanted):
                return line
    return next(filter(None, (hint(case) for hint in _HINTS)), None)
