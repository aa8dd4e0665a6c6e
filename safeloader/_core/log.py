"""The file that `SAFELOADER_LOG` names, which holds one finding on each line, as JSON."""

from __future__ import annotations

import collections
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
CUT_OFF = " [cut off]"  # It marks the end of a line that a killed run left unfinished.

_started: set[str] = set()  # the paths that this process has found writable


def is_distributed() -> bool:
    """Return True once this process has joined a process group."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int | None:
    """Return this process's rank, or None in a run of one process."""
    if is_distributed():
        return torch.distributed.get_rank()
    text = os.environ.get("RANK", "")
    if text.isdecimal():
        return int(text)
    return None


def _open(path: str) -> int:
    """Open the log for appending, and return its descriptor. An error names the setting that is at fault."""
    try:
        return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    except OSError as error:
        raise OSError(error.errno, f"SAFELOADER_LOG cannot be written: {error.strerror}", path) from None


def start(path: str | None) -> None:
    """Fail now if the log cannot be written. One that was writable earlier in this run gives a warning instead."""
    if path is None:
        return
    try:
        _end_an_unfinished_line(path)
    except OSError:
        if path not in _started:
            raise
    _started.add(path)


def _end_an_unfinished_line(path: str) -> None:
    """End the log's last line, if a run was killed while it wrote it, so that the next record stands alone."""
    with open(_open(path), "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size or not file.seekable():
            return
        file.seek(size - 1)
        if file.read(1) == b"\n":
            return
        time.sleep(0.1)  # Another rank may be in mid-write.
        if os.fstat(file.fileno()).st_size != size:
            return
        if _ends_in_a_record(path):
            file.write(b"\n")
        else:
            file.write(CUT_OFF.encode() + b"\n")


def _ends_in_a_record(path: str) -> bool:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        last_line = "".join(collections.deque(file, maxlen=1))
    try:
        return bool(json.loads(last_line))
    except ValueError:
        return False


def dumps(value: Any) -> str:
    """Return one line of JSON that cannot drive a terminal. An index may be anything: what JSON lacks becomes text."""
    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=brief)
    if text.isprintable():
        return text
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    """Return JSON's escape for what does not print, such as a lone surrogate in a file name that is not Unicode."""
    if character.isprintable():
        return character
    return json.dumps(character)[1:-1]


def append(path: str, findings: Iterable[Finding], dataset: dict[str, Any] | None = None) -> Finding | None:
    """Write findings to the log. If that fails, which must not stop a run, return the warning to give.

    Each line is one unbuffered write in append mode, so the lines of several ranks do not mix.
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
