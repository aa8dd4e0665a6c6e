"""Naming the stage that a stack is in: a transform, a method of the dataset, the collate, a decoder or our checks.

The innermost stage gets the time. A helper that a stage calls is part of that stage, and so is a transform that one of
a library's transforms uses inside.
"""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Dataset

from .._core.datasets import holdings
from .._core.frames import is_ours, is_standard, is_users
from .._core.text import clean, function_name
from .._core.unwrap import innermost_datasets
from .._diagnose.transforms import CALLS
from .._inspect.given import Given
from .._inspect.untouched import is_users_object
from .._loader.trainers import samplers_of

_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__")
_TORCHS_LOADER = ("torch.utils.data.dataloader", "torch.utils.data._utils.fetch")
_OUR_COLLATE = ("safeloader._loader.stack", "safeloader._loader.gather")  # They do the work of `default_collate`.
# A profile runs these for a stock loader too, so they are not the checks.
_MEASURING = ("safeloader._profile.", "safeloader._inspect.", "safeloader._workers.opened")
_DECODERS = {  # by package and function
    ("PIL", "open"): "PIL.Image.open",
    ("PIL", "load"): "PIL.Image.load",
    ("numpy", "load"): "numpy.load",
    ("torch", "load"): "torch.load",
    ("torchvision", "decode_image"): "torchvision.io.decode_image",
    ("torchvision", "decode_jpeg"): "torchvision.io.decode_jpeg",
    ("torchvision", "decode_png"): "torchvision.io.decode_png",
    ("torchaudio", "load"): "torchaudio.load",
    ("soundfile", "read"): "soundfile.read",
    ("librosa", "load"): "librosa.load",
    ("imageio", "imread"): "imageio.imread",
    ("tifffile", "imread"): "tifffile.imread",
    ("pydicom", "dcmread"): "pydicom.dcmread",
    ("h5py", "__getitem__"): "h5py",
}


class Stage(NamedTuple):
    """A stage, and where in it a stack was."""

    name: str
    place: str = ""  # a line of the user's, a library's name, or a role such as "collate"
    is_users: bool = False
    is_closed: bool = False  # The library code that it calls is part of it.


PROFILER = Stage("profile")  # the measuring itself, which is no part of the result
_LOADER = Stage("DataLoader", "torch")
_CHECKS = Stage("safeloader", "checks")
_DEFAULT_COLLATE = Stage("default_collate", "collate", is_closed=True)


class StageNamer:
    """Knows the parts of one loader."""

    def __init__(self, given: Given) -> None:
        inner_classes = {type(dataset) for dataset in innermost_datasets(given.dataset)}
        self._dataset_classes: tuple[type, ...] = (Dataset, type(given.dataset), *inner_classes)
        self._collate_code = _code_of(given.collate)
        self._collate_name = function_name(given.collate).rpartition("<locals>.")[2]
        self._sampler = Stage(_class_name(samplers_of(given.loader)[-1]), "sampler", is_closed=True)
        held = [value for _, _, value in holdings(given.dataset) if type(value) is types.FunctionType]
        self._held_code = {function.__code__ for function in held}

    def stage_of(self, frames: Iterable[FrameType]) -> Stage:
        """Return the stage that a stack is in. Its outermost frame comes first."""
        stage = PROFILER
        for frame in frames:
            if stage is self._sampler:
                break
            stage = self._begun_by(frame, stage) or stage
        return stage

    def _begun_by(self, frame: FrameType, outer: Stage) -> Stage | None:
        """Return the stage that this frame runs, or None if it is a part of the `outer` one."""
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        if code is self._collate_code:
            return self._collate_stage(frame)
        filename = code.co_filename
        if filename == "<string>":  # The methods of a dataclass belong to the module that defines it.
            filename = frame.f_globals.get("__file__") or filename
        if is_ours(filename):
            return self._our_stage(module, outer)
        if module in _TORCHS_LOADER:
            return _LOADER
        if is_standard(filename):
            return None
        if is_users(filename):
            return self._users_stage(frame, outer)
        return self._librarys_stage(frame, module, outer)

    def _collate_stage(self, frame: FrameType) -> Stage:
        is_the_users = is_users(frame.f_code.co_filename)
        return Stage(self._collate_name, "collate", is_the_users, is_closed=not is_the_users)

    def _our_stage(self, module: str, outer: Stage) -> Stage | None:
        if module == f"{__package__}.keys":
            return self._sampler
        if module.startswith(_MEASURING):
            return None
        if outer is PROFILER and module.startswith("safeloader._core."):
            return None
        if module in _OUR_COLLATE:
            return _DEFAULT_COLLATE
        return _CHECKS

    def _users_stage(self, frame: FrameType, outer: Stage) -> Stage | None:
        code = frame.f_code
        owner = _self_of(frame)
        if owner is None:
            if outer.is_users and code not in self._held_code:
                return None
            name = _name_of_function(code)
        elif code.co_name in ("__call__", "forward"):
            name = _class_name(owner)
        elif issubclass(type(owner), self._dataset_classes):
            name = f"{_class_name(owner)}.{code.co_name}"
        elif outer.name == _class_name(owner):  # A library's base class has called the user's method.
            name = outer.name
        elif outer.is_users:
            return None
        else:
            name = f"{_class_name(owner)}.{code.co_name}"
        place = f"{os.path.basename(code.co_filename)}:{frame.f_lineno or code.co_firstlineno}"
        return Stage(name, place, is_users=True)

    def _librarys_stage(self, frame: FrameType, module: str, outer: Stage) -> Stage | None:
        function = frame.f_code.co_name
        package = module.partition(".")[0]
        if outer.place == "decoder":
            return None
        is_a_loaded_image = function == "load" and module == "PIL.Image"  # Every operation calls it, to no effect.
        if (package, function) in _DECODERS and not is_a_loaded_image:
            return Stage(_DECODERS[package, function], "decoder", is_closed=True)
        is_part_of_a_check = outer is _CHECKS and function not in _LOADING_METHODS
        if outer.is_closed or is_part_of_a_check:
            return None
        if frame.f_code in self._held_code:
            return Stage(function, package)
        if function in _LOADING_METHODS:
            owner = _self_of(frame)
            if issubclass(type(owner), self._dataset_classes):
                return Stage(f"{_class_name(owner)}.{function}", package)
        if function in CALLS:
            return _transform_stage(_self_of(frame))
        return None


def _transform_stage(transform: Any) -> Stage | None:
    """Return the stage of an object whose `__call__` is a library's."""
    package = type(transform).__module__.partition(".")[0]
    is_torchs_machinery = package == "torch" and not issubclass(type(transform), nn.Module)
    if transform is None or is_torchs_machinery:
        return None
    runs_others = issubclass(type(transform), nn.Sequential) or "transforms" in getattr(transform, "__dict__", ())
    return Stage(_class_name(transform), package, is_closed=not runs_others and not is_users_object(transform))


def _self_of(frame: FrameType) -> Any:
    """Return the object whose method a frame runs, or None."""
    code = frame.f_code
    if not code.co_argcount:
        return None
    name = code.co_varnames[0]
    first = frame.f_locals.get(name)
    if name == "self" or getattr(getattr(type(first), code.co_name, None), "__code__", None) is code:
        return first
    return None


def _name_of_function(code: CodeType) -> str:
    """Return a function's name. That of a lambda has its line, so that several are not taken for one stage."""
    if code.co_name == "<lambda>":
        return f"<lambda>:{code.co_firstlineno}"
    return code.co_name


def _class_name(value: Any) -> str:
    return clean(type(value).__name__, 80)


def _code_of(function: Any) -> CodeType | None:
    """Return the code with which a call of a function, a method or an object begins."""
    while isinstance(function, functools.partial):
        function = function.func
    if not isinstance(function, (types.FunctionType, types.MethodType)):
        function = type(function).__call__
    if isinstance(function, types.FunctionType) and function.__code__ is nn.Module.__call__.__code__:
        return None  # Every module has that code. This one is named as a transform is.
    return getattr(function, "__code__", None)
