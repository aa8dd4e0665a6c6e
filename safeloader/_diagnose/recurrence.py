"""Does a further load of a sample go wrong in the same way as the first?"""

from __future__ import annotations

from .._core.exceptions import causes_of
from .._core.faults import Fault
from .._core.fields import FieldType, read_out, type_of, value_at
from .._core.foreign import may_fail
from .trace import Trace


def can_be_checked(fault: Fault) -> bool:
    """False for a fault that does not show in the sample alone, such as one that a collate meets."""
    return fault.aspect == "raised" or fault.got is not None or fault.recurs is not None


def shows(fault: Fault, trace: Trace) -> bool:
    """True if this load went wrong in the way that `fault` did."""
    if trace.error is not None:
        return fault.aspect == "raised" and _is_the_same_error(fault, trace.error)
    if fault.aspect == "raised":
        return False
    if fault.got is None:
        return fault.recurs is None or fault.recurs(trace.sample)
    with may_fail():  # this time the sample may lack the field
        value = value_at(trace.sample, fault.path)
        if fault.violates is not None:
            return fault.violates(value)
        if fault.got.kind in ("mapping", "sequence", "numbers"):
            value = read_out(value)
        return _is_odd_alike(fault, fault.got, type_of(value))
    return False


def _is_the_same_error(fault: Fault, error: BaseException) -> bool:
    if type(causes_of(error)[-1]).__name__ != fault.finding.cause:
        return False
    # In a confined child, an inherited pipe or socket raises an OSError of its own.
    return getattr(error, "errno", None) == getattr(fault.error or error, "errno", None)


def _is_odd_alike(fault: Fault, then: FieldType, now: FieldType) -> bool:
    """The sizes that were not at fault may differ, as they do after a random resize."""
    if now == then or (then.kind == "numbers" and now.kind == "sequence"):
        return True
    if now._replace(shape=None) != then._replace(shape=None) or len(now.shape or ()) != len(then.shape or ()):
        return False
    if fault.aspect != "shape":
        return then.kind in ("tensor", "ndarray", "image")
    wanted = fault.wanted_shape
    if wanted is None or "..." in wanted or then.shape is None or now.shape is None:
        return False
    if len(wanted) != len(then.shape):
        return True
    wrong = [axis for axis, size in enumerate(wanted) if isinstance(size, int) and then.shape[axis] != size]
    return bool(wrong) and all(now.shape[axis] == then.shape[axis] for axis in wrong)
