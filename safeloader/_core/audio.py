"""Reading an audio file with soundfile, which need not be installed.

libsndfile decodes what is left of a file that was cut short, and raises nothing. So the length is checked here.
"""

from __future__ import annotations

import os
import struct
from typing import Any, BinaryIO

import numpy as np

WAVEFORM = "waveform"
SAMPLE_RATE = "sample_rate"

_FRAMES_PER_READ = 1 << 20  # A damaged header may claim any length, so it must not decide our memory.
# The byte order of each container of chunks, and the name of the chunk that holds the sound.
_CHUNKED = {b"RIFF": ("<", b"data"), b"RIFX": (">", b"data"), b"FORM": (">", b"SSND")}
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe puts this size or a greater one in the header.
_LONGEST_OGG_PAGE = 65307
_OGG_HEADER = 27
_ID3_HEADER = 10


def read_audio(path: str) -> dict[str, Any]:
    """Return a recording's waveform, as `float32[channels, frames]`, and its sample rate."""
    import soundfile

    with open(path, "rb") as file:
        _check_the_container(file)
        is_counted_mp3 = _has_an_mp3_frame_count(file)
        file.seek(0)
        try:
            # Given a name, libsndfile would take any bytes for the format that the extension stands for.
            with soundfile.SoundFile(file) as sound:
                waveform = _decode(sound)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is damaged, or is not audio that soundfile reads ({error.error_string})") from None

    frames = waveform.shape[1]
    if not frames:
        raise ValueError("it has a header and no sound")
    knows_its_length = sound.format == "FLAC" or is_counted_mp3
    if knows_its_length and frames < sound.frames < _UNKNOWN_SIZE:
        raise ValueError(f"it is cut short: it holds {frames:,} of the {sound.frames:,} frames that its header states")
    return {WAVEFORM: waveform, SAMPLE_RATE: sound.samplerate}


def _decode(sound: Any) -> np.ndarray[Any, Any]:
    blocks = []
    while True:
        block = sound.read(_FRAMES_PER_READ, dtype="float32", always_2d=True)
        blocks.append(block.T)
        if len(block) < _FRAMES_PER_READ:
            return np.concatenate(blocks, axis=1)


def _check_the_container(file: BinaryIO) -> None:
    """Raise `ValueError` if a WAV, AIFF or Ogg file ends before it says that it does."""
    size = os.fstat(file.fileno()).st_size
    magic = file.read(4)
    if magic in _CHUNKED:
        _check_chunks(file, size, *_CHUNKED[magic])
    elif magic == b"OggS":
        _check_the_last_page(file, size)


def _check_chunks(file: BinaryIO, size: int, byte_order: str, name_of_sound: bytes) -> None:
    start = 12
    while start + 8 <= size:
        file.seek(start)
        name, stated = struct.unpack(f"{byte_order}4sI", file.read(8))
        start += 8
        if name == name_of_sound:
            present = size - start
            if present + 1 < stated < _UNKNOWN_SIZE:  # Some programs count a byte of padding that they leave out.
                raise ValueError(
                    f"it is cut short: it holds {present:,} of the {stated:,} bytes that its header states"
                )
            return
        start += stated + stated % 2


def _check_the_last_page(file: BinaryIO, size: int) -> None:
    file.seek(max(0, size - _LONGEST_OGG_PAGE))
    _, marker, rest = file.read().rpartition(b"OggS\0")
    page = marker + rest
    if not marker:
        return
    if len(page) >= _OGG_HEADER:
        body_start = _OGG_HEADER + page[_OGG_HEADER - 1]
        if body_start + sum(page[_OGG_HEADER:body_start]) <= len(page):
            return
    raise ValueError("it is cut short: it ends in the middle of an Ogg page")


def _has_an_mp3_frame_count(file: BinaryIO) -> bool:
    """Return True for an MP3 file that states its length. That of any other is only estimated from its size."""
    file.seek(0)
    header = file.read(_ID3_HEADER)
    start = 0
    if header.startswith(b"ID3"):
        for byte in header[6:]:
            start = (start << 7) | byte
        start += _ID3_HEADER
    file.seek(start)
    frame = file.read(48)
    return frame.startswith(b"\xff") and (b"Xing" in frame or b"Info" in frame)
