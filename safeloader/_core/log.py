"""`SAFELOADER_LOG`: findings as JSON lines."""

from __future__ import annotations

import collections
import contextlib
import datetime
import json
import os
import socket
import time
from collections.abc import Iterable
from typing import Any

import torch

from .boundary import not_checked
from .findings import Finding, to_record
from .text import brief

FORMAT = "safeloader-log"
VERSION = 1
CUT_OFF = " [cut off]"

_started: set[str] = set()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int | None:
    """None in a run of one process."""
    if is_distributed():
        return torch.distributed.get_rank()
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    except OSError as error:
        raise OSError(error.errno, f"SAFELOADER_LOG cannot be written: {error.strerror}", path) from None


def start(path: str | None) -> None:
    """Fail now if the log cannot be written. One that was writable earlier in this run gives a warning instead."""
    if path is not None:
        with contextlib.suppress(OSError) if path in _started else contextlib.nullcontext():
            _close_an_unfinished_line(path)
        _started.add(path)


def _close_an_unfinished_line(path: str) -> None:
    with open(_open(path), "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size and file.seekable():
            file.seek(size - 1)
            if file.read(1) == b"\n":
                return
            time.sleep(0.1)  # another rank may be in mid-write
            if os.fstat(file.fileno()).st_size == size:
                file.write(b"\n" if _ends_in_a_record(path) else CUT_OFF.encode() + b"\n")


def _ends_in_a_record(path: str) -> bool:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        try:
            return bool(json.loads(collections.deque(file, maxlen=1)[0]))
        except ValueError:
            return False


def dumps(value: Any) -> str:
    """One line of JSON that cannot drive a terminal. An index may be anything, and what JSON lacks becomes text."""
    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=brief)
    # This also escapes the lone surrogates in a file name that is not valid Unicode.
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def append(path: str, findings: Iterable[Finding], dataset: dict[str, Any] | None = None) -> Finding | None:
    """Each line is one unbuffered write in append mode, so the lines of several ranks do not mix.

    Returns the warning to give if the log cannot be written, which must not stop a run.
    """
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    head = {"format": FORMAT, "version": VERSION, "time": now, "host": socket.gethostname(), "dataset": dataset}
    try:
        with open(_open(path), "wb", buffering=0) as file:
            for finding in findings:
                record = {**head, **to_record(finding), "rank": finding.rank or 0, "ranked": finding.rank is not None}
                file.write(dumps(record).encode() + b"\n")
    except OSError as error:
        problem = f"the log {path} cannot be written ({os.strerror(error.errno or 0)}), so findings are missing from it"
        advice = "free some space or set SAFELOADER_LOG to another path; .findings still has them"
        return not_checked(problem, advice)
    return None
