"""What `profile` returns, and its text."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from .._core.evidence import MOST_FILES
from .._core.text import brief, clean, count

_LEAST_SHARE = 0.01
_MOST_STAGES = 10
_MOST_SAMPLES = 3
_LEAST_SLOW_SECONDS = 0.001
_LEAST_SLOW_SECONDS_OF_A_STREAM = 0.05  # Its samples are timed only once, so a pause of the machine may be among them.


class SlowSample(NamedTuple):
    """A sample, and how long it took to load.

    Attributes:
        index: Its index, or its position in a stream.
        seconds: The time of its load.
        files: The files that it read. It is empty where they are not known.
    """

    index: Any
    seconds: float
    files: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Where a loader's time goes. `str()` is the summary. It is plain data, and keeps no dataset alive.

    Attributes:
        stages: Each stage's own share of the time, largest first.
        places: For each stage, its busiest line, its library or its role.
        sample_seconds: The time of one sample with no workers.
        slowest: The slowest samples.
        workers: The loader's own number of workers.
        rates: Samples per second, by number of workers.
        startup: Seconds until the first batch, by number of workers.
        advice: The summary's lines of advice.
        notes: The summary's notes.
        is_stream: True if the dataset is a stream.
    """

    stages: dict[str, float]
    places: dict[str, str]
    sample_seconds: float | None
    slowest: tuple[SlowSample, ...]
    workers: int
    rates: dict[int, float]
    startup: dict[int, float]
    advice: tuple[str, ...]
    notes: tuple[str, ...]
    is_stream: bool

    def __str__(self) -> str:
        lines = [self._headline(), *self._stage_lines(), *self._rate_lines(), *self._slowest_lines()]
        lines += [f"advice: {advice}" for advice in self.advice]
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join(clean(line, 1000) for line in lines)

    def __repr__(self) -> str:
        return str(self)  # At a prompt or in a notebook, `profile(loader)` should show the result.

    def _headline(self) -> str:
        sentences = []
        if self.workers in self.rates:
            sentences.append(f"{_number(self.rates[self.workers])} samples/s with {count(self.workers, 'worker')}.")
        if self.sample_seconds is not None:
            sentences.append(f"One sample takes {duration(self.sample_seconds)}:")
        return " ".join(sentences) or "No sample was loaded."

    def _stage_lines(self) -> list[str]:
        names = [name for name, share in self.stages.items() if share >= _LEAST_SHARE][:_MOST_STAGES]
        width = max(map(len, names), default=0)
        return [f"{self.stages[name]:6.0%}  {name:{width}}   {self.places[name]}" for name in names]

    def _rate_lines(self) -> list[str]:
        if not self.rates:
            return []
        rates = [f"{workers}: {_number(rate)}/s" for workers, rate in self.rates.items()]
        startups = [f"{workers}: {duration(seconds)}" for workers, seconds in self.startup.items()]
        return ["   ".join(["workers", *rates]), "   ".join(["first batch", *startups])]

    def _slowest_lines(self) -> list[str]:
        """Return a line for each of the slowest samples that stands out from the usual one."""
        least = max(2 * (self.sample_seconds or 0), _LEAST_SLOW_SECONDS)
        noun = "sample"
        if self.is_stream:
            noun = "position"
            least = max(least, _LEAST_SLOW_SECONDS_OF_A_STREAM)
        lines = []
        for sample in self.slowest[:_MOST_SAMPLES]:
            if sample.seconds >= least:
                line = f"slow: {noun} {brief(sample.index)} took {duration(sample.seconds)}"
                lines.append("   ".join([line, *sample.files[:MOST_FILES]]))
        return lines


def _number(value: float) -> str:
    if value >= 10:
        return f"{value:,.0f}"
    return f"{value:.2g}"


def duration(seconds: float) -> str:
    """Return a time as text, in seconds or milliseconds."""
    if seconds >= 1:
        return f"{_number(seconds)} s"
    return f"{_number(seconds * 1000)} ms"
