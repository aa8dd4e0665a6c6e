"""Help lines for common mistakes, and for causes outside the sample. Each is offered only where the facts fit it.

A hint is one function that returns its line or None, and one entry in `_HINTS` or `_SHAPE_HINTS`.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import as_numpy
from .._core.datasets import holdings, is_table, length
from .._core.faults import Fault
from .._core.fields import ARRAYS, value_at
from .._core.outside_causes import causes_of, is_transient
from .._core.text import cut, shape_text
from .._core.unwrap import row_order
from .contents import Array
from .missing_paths import backslash_advice, paths_in
from .patterns import Tail
from .sources import frames_of

Shape = tuple[int, ...]
WantedShape = tuple[int | str, ...]  # a name stands for any size

_BATCH_AXIS_NAMES = ("B", "N", "batch", "batch_size")
_LARGEST_USUAL_CLASS = 32  # an array with no larger value may as well be a map of classes
_MODES_NOT_TO_SCALE = {"P": "a palette image", "F": "a float image", "I": "a 32-bit image", "I;16": "a 16-bit image"}
_DEFAULT_DTYPES = {"float": "float32", "int": "int64", "complex": "complex64"}
_TRANSIENT = (
    "this kind of error comes from storage or the network and often passes, so the sample may be fine: "
    "try again, or raise retries="
)
# The columns by which a user knows a row, the most telling first.
_TELLING_COLUMNS = (
    *("id", "idx", "uid", "doc_id", "key", "url", "path", "file"),
    *("title", "text", "sentence", "question", "prompt"),
)
_MOST_COLUMNS_READ = 12
_MOST_COLUMNS_SHOWN = 2


class FaultContext(NamedTuple):
    """A fault, and all else that a hint may go by."""

    fault: Fault
    dataset: Any = None  # the innermost one
    key: Any = None  # the sample's key in that dataset
    sample: Any = None
    batch_size: int | None = None


def fits(shape: Shape, wanted: WantedShape) -> bool:
    """Return True if a shape has the wanted axes, and the wanted size in each that has no name."""
    if len(shape) != len(wanted):
        return False
    return all(size == want for size, want in zip(shape, wanted) if not isinstance(want, str))


def _batch_axis_in_schema(context: FaultContext, got: Shape, wanted: WantedShape) -> str | None:
    if context.fault.finding.check != "schema" or not wanted or not fits(got, wanted[1:]):
        return None
    is_the_batch_size = wanted[0] == context.batch_size and context.batch_size != 1  # a 1 is rather a channel
    if wanted[0] in _BATCH_AXIS_NAMES or is_the_batch_size:
        return f'a schema describes one sample, without the batch axis: write "{shape_text(wanted[1:])}"'
    return None


def _window_off_the_end(context: FaultContext, got: Shape, wanted: WantedShape) -> str | None:
    """Recognise a window that starts at its index and ends with the data: its index and rows add up to `__len__`."""
    if type(context.key) is not int or len(got) != len(wanted):
        return None
    wrong_axes = [(size, want) for size, want in zip(got, wanted) if isinstance(want, int) and size != want]
    claimed = length(context.dataset)
    if len(wrong_axes) != 1 or not claimed:
        return None

    rows, width = wrong_axes[0]
    if context.key + rows != claimed or not 1 < rows < width < claimed:
        return None
    return Tail(right=claimed - width + 1, claimed=claimed, width=width).advice(context.dataset)


def _missing_channel(context: FaultContext, got: Shape, wanted: WantedShape) -> str | None:
    if not got or not fits(got, wanted[1:]):
        return None
    if wanted[0] in (1, "C", "_", "channels"):
        return "the channel axis is missing: return x[None] (or x.unsqueeze(0)) from __getitem__, and use in_channels=1"
    return None


def _channels_last(context: FaultContext, got: Shape, wanted: WantedShape) -> str | None:
    if len(got) != 3:
        return None
    height, width, channels = got
    if channels <= 4 and fits((channels, height, width), wanted) and wanted[0] == channels:
        return "the channels are last: return x.permute(2, 0, 1) for a tensor, or x.transpose(2, 0, 1) for an array"
    return None


def _values_of(context: FaultContext) -> Array | None:
    """Return the numbers of the field at fault, if the sample is at hand."""
    got = context.fault.got
    if context.sample is None or got is None or got.shape is None:
        return None
    return as_numpy(value_at(context.sample, context.fault.path))


def _not_a_tensor_yet(context: FaultContext) -> str | None:
    got = context.fault.got
    if context.fault.aspect != "type" or got is None or got.kind != "image":
        return None
    if got.dtype in _MODES_NOT_TO_SCALE:
        return f"return np.array(image), which keeps the values of {_MODES_NOT_TO_SCALE[got.dtype]} as they are"
    advice = (
        "end the transforms with ToTensor() (in torchvision's v2: ToImage() and ToDtype(torch.float32, scale=True))"
    )
    if got.dtype == "L":
        return f"{advice}. That divides by 255, so for a mask return np.array(image)"
    return advice


def _unscaled_pixels(context: FaultContext) -> str | None:
    """Recognise values up to 255 where 0..1 is wanted. They may be pixels, a mask, or a label to ignore."""
    got = context.fault.got
    if context.fault.wanted_ranges != ((0, 1),) or got is None:
        return None
    if got.shape is None or len(got.shape) < 2:
        return None
    values = _values_of(context)
    if values is None:
        return None
    could_be_bytes = values.min() >= 0 and 2 < values.max() <= 255
    if not could_be_bytes:
        return None

    distinct = set(np.unique(values).tolist())
    if distinct == {0, 1, 255}:
        return "255 may mark pixels that the loss is to ignore: if so, allow it in the schema"
    if distinct <= {0, 255}:
        return "this looks like a mask saved as 0 and 255: if 255 is the object, and no label to ignore, use mask > 0"
    if str(got.dtype).startswith("float") and values.max() > _LARGEST_USUAL_CLASS:
        return "these look like pixels in 0..255: divide by 255. ToTensor does so only for uint8 input, not for floats"
    return None


def _negative_stride(context: FaultContext) -> str | None:
    if context.fault.aspect == "stride":
        return "a flip such as x[::-1] or np.flip gives a negative stride: return x.copy()"
    return None


def _object_array(context: FaultContext) -> str | None:
    got = context.fault.got
    if got is not None and got.dtype == "object":
        return (
            "give the array a numeric dtype: columns of mixed types need table.to_numpy(np.float32). "
            "That keeps 7 digits, so return ids and timestamps apart"
        )
    return None


def _wrong_dtype(context: FaultContext) -> str | None:
    """Advise a cast, with a warning where it would or might change the values."""
    fault = context.fault
    if fault.wanted_dtype is None:
        return None
    wanted = _DEFAULT_DTYPES.get(fault.wanted_dtype, fault.wanted_dtype)
    got = None
    if fault.got is not None:
        got = fault.got.dtype

    cast = f'cast it in __getitem__: x.to(torch.{wanted}) for a tensor, np.asarray(x, dtype="{wanted}") otherwise'
    if got in ("uint8", "uint16") and "float" in wanted:
        return f"{cast}. If these are pixels, also scale them as the others are"
    keeps_values = _cast_keeps_values(got, wanted, _values_of(context))
    if keeps_values is None:
        return f"if its {got} values all fit into {wanted}, {cast}. If not, rescale or round them first"
    if not keeps_values:
        return f"a cast to {wanted} would change its {got} values: rescale or round them first, or keep {got} for all"
    return cast


def _cast_keeps_values(got: str | None, wanted: str, values: Array | None) -> bool | None:
    """Return whether a cast is harmless, or None if that is unknown. A float may lose its last digits to another."""
    if got not in np.sctypeDict or wanted not in np.sctypeDict:
        return None
    if np.can_cast(got, wanted):
        return True
    if values is None:
        if (got, wanted) == ("float64", "float32"):
            return True
        return None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the very overflow that is looked for
        cast = values.astype(wanted)
    if values.dtype.kind == cast.dtype.kind == "f":
        return np.array_equal(np.isfinite(values), np.isfinite(cast))
    return np.array_equal(cast, values)


def _none(context: FaultContext) -> str | None:
    got = context.fault.got
    if got is None or got.kind != "None":
        return None
    if context.fault.path:
        return "use a placeholder such as -1 or an empty string, or pass a collate_fn that handles None"
    return 'is an error swallowed, or a return missing? To skip bad samples, let it raise and pass on_error="replace"'


def _wrong_kind(fault: Fault) -> str | None:
    """Return the kind of a field whose type is at fault, unless it is a mapping, where the keys are."""
    if fault.aspect != "type" or fault.got is None or fault.got.keys is not None:
        return None
    return fault.got.kind


def _unknown_object(context: FaultContext) -> str | None:
    if context.fault.finding.check != "collate":
        return None
    if _wrong_kind(context.fault) in (None, "None", "image", "ndarray"):
        return None
    return "convert it to a tensor, number or string in __getitem__, or pass a collate_fn that handles it"


def _mixed_types(context: FaultContext) -> str | None:
    if context.fault.finding.check == "mismatch" and _wrong_kind(context.fault) is not None:
        return "return the same type for this field from every sample"
    return None


def _stop_iteration(context: FaultContext) -> str | None:
    if isinstance(context.fault.error, StopIteration):
        return "a next() found nothing; DataLoader would take this StopIteration for the end of the epoch, in silence"
    return None


def _backslashes(context: FaultContext) -> str | None:
    return backslash_advice(paths_in(context.fault.error))


def _filtered_table(context: FaultContext) -> str | None:
    """Recognise a position that is looked up as a label in a table of pandas, some of whose rows were dropped."""
    pandas = sys.modules.get("pandas")
    label = _row_missed_by_pandas(context.fault.error)
    if pandas is None or label is None:
        return None
    for name, _, table in holdings(context.dataset):
        if not isinstance(table, (pandas.DataFrame, pandas.Series)) or table is context.dataset:
            continue
        if 0 <= label < len(table) and label not in table.index:
            return (
                f"{name} has no row labelled {label}, as happens after filtering or splitting: "
                "call .reset_index(drop=True) on it, or look rows up with .iloc[i]"
            )
    return None


def _row_missed_by_pandas(error: BaseException | None) -> Any:
    """Return the integer that pandas has raised a KeyError for, or None for any other exception."""
    if not isinstance(error, KeyError) or not error.args:
        return None
    label = error.args[0]
    modules = (frame.f_globals.get("__name__", "") for frame in frames_of(error))
    if hasattr(label, "__index__") and any(module.startswith("pandas.") for module in modules):
        return label
    return None


# The first that fits is given. Those of a shape get the one that a field has and the one that it should have.
_SHAPE_HINTS = (_batch_axis_in_schema, _missing_channel, _channels_last, _window_off_the_end)
_HINTS = (
    _not_a_tensor_yet,
    _unscaled_pixels,
    _negative_stride,
    _object_array,
    _wrong_dtype,
    _none,
    _unknown_object,
    _mixed_types,
    _stop_iteration,
    _backslashes,
    _filtered_table,
)


def hint_for(context: FaultContext) -> str | None:
    """Return the help line of the first hint that fits."""
    line = _shape_hint_for(context)
    if line is not None:
        return line
    for hint in _HINTS:
        line = hint(context)
        if line is not None:
            return line
    return None


def _shape_hint_for(context: FaultContext) -> str | None:
    fault = context.fault
    if fault.aspect != "shape" or fault.got is None or fault.got.shape is None:
        return None
    if fault.wanted_shape is None or "..." in fault.wanted_shape:
        return None
    for hint in _SHAPE_HINTS:
        line = hint(context, fault.got.shape, fault.wanted_shape)
        if line is not None:
            return line
    return None


def external_cause(context: FaultContext) -> str | None:
    """Return the help line for a failed load whose cause lies outside the sample, which is then not blamed."""
    error = context.fault.error
    if error is None or context.fault.finding.check != "load":
        return None
    if is_transient(error):
        return _TRANSIENT
    if isinstance(causes_of(error)[-1], IndexError) and type(context.key) is int:
        return _uneven_lists(context.dataset, context.key)
    return None


def _uneven_lists(dataset: Any, index: int) -> str | None:
    """Recognise two lists, such as of images and of masks, of which one ends a little before `index`."""
    lengths = {}
    for name, _, value in holdings(dataset):
        is_an_attribute = "[" not in name and name != "dataset"
        if is_an_attribute and _is_a_list(value):
            lengths[name] = len(value)

    size = length(dataset)
    whole_lists = [name for name in lengths if lengths[name] == size]
    short_lists = [name for name in lengths if lengths[name] <= index]
    if not whole_lists or not short_lists:
        return None
    whole = whole_lists[0]
    short = max(short_lists, key=lengths.__getitem__)
    if 2 * lengths[short] < lengths[whole]:
        return None  # it is a list of something else, such as classes
    return (
        f"{whole} has {lengths[whole]:,} items, but {short} has {lengths[short]:,}. This sample is not at fault: "
        "one that is missing earlier shifts every later pair. Pair the two by name, and delete nothing"
    )


def _is_a_list(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return value.ndim > 0
    return isinstance(value, (list, tuple))


def row_excerpt(context: FaultContext) -> str | None:
    """Return the id or text of a bad row of Hugging Face's `datasets`, by which the user can find it."""
    classes = type(context.dataset).__mro__
    if not any(cls.__module__.startswith("datasets.") for cls in classes):
        return None

    row = _row_of(context)
    names = [name for name in _TELLING_COLUMNS if isinstance(row.get(name), (str, int))]
    names += [name for name, value in row.items() if isinstance(value, str) and name not in names]
    if not names:
        return None
    cells = [f"{name}={_cell_text(row[name])}" for name in names[:_MOST_COLUMNS_SHOWN]]
    return f"the row has {', '.join(cells)}"


def _row_of(context: FaultContext) -> dict[str, Any]:
    """Return a table's own cells, so that no transform runs. For a stream there is only the sample."""
    table, index = context.dataset, context.key
    if is_table(table) and type(index) is int and 0 <= index < len(table):
        order = row_order(table)
        if order is not None:
            index = int(order[index])
        names = [column.name for column in table.data.schema if _may_be_telling(column)]
        return {name: table.data.column(name)[index].as_py() for name in names[:_MOST_COLUMNS_READ]}

    if isinstance(context.sample, dict):
        return dict(context.sample)
    return {}


def _may_be_telling(column: Any) -> bool:
    """Return True for a column of Arrow that has a telling name, or holds a `string` or `large_string`."""
    return column.name in _TELLING_COLUMNS or "string" in str(column.type)[: len("large_string")]


def _cell_text(value: str | int) -> str:
    if isinstance(value, str):
        return repr(cut(value, 60))
    return str(value)
