"""Loading a bad sample again, beside a few good ones, to settle its blame and find its file and origin."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.evidence import Source
from .._core.faults import Fault
from .._core.findings import Finding
from .._core.randomness import RandomState
from .._core.text import error_text
from .._core.unwrap import innermost
from .._core.user_code import may_fail
from . import child, files, origin, patterns, transforms
from .chance import Judgement, Retrial, can_be_checked, shows
from .replay_files import FileSearch
from .trace import Trace, trace_of

_GOOD_SAMPLES = 3
_MOST_TRIED = 3 * _GOOD_SAMPLES
_NOT_REPRODUCED = "not reproduced when loaded again, so it may be random or transient"
_RANDOM_STEP = "the sample is fine without {name}, which is random: change that step, or handle its result after it"
_DRAWN = "the sample is fine: {path} is drawn at random, and other draws load; look at that file"


@dataclasses.dataclass
class ReplayHistory:
    """What the replays so far have shown about the faults of one cause."""

    replays: int = 0
    is_harmless: bool = False  # a replay has reproduced one with no write or connection
    has_files: bool = False  # a replay has found the files of one
    first_load_misleads: bool = False  # a replay has not borne out the file that a first load pointed to
    comes_and_goes: bool = False  # a sample has loaded without the fault on a retry
    random_transform: str | None = None  # the name of the one that causes them


class Histories:
    """The `ReplayHistory` of each cause. Faults have one cause if their check, field and exception class are equal."""

    def __init__(self) -> None:
        self._by_cause: dict[Any, ReplayHistory] = collections.defaultdict(ReplayHistory)

    def of(self, fault: Fault) -> ReplayHistory:
        return self._by_cause[_cause_of(fault)]


def _cause_of(fault: Fault) -> tuple[str | None, ...]:
    return fault.finding.check, fault.finding.field, fault.finding.cause


class Replayed(NamedTuple):
    """The result of one replay. It carries what a child has added to the `ReplayHistory` back to its parent."""

    finding: Finding
    searched_for_files: bool  # the fault was reproduced, and its file was looked for
    comes_and_goes: bool = False
    random_transform: str | None = None


@dataclasses.dataclass(frozen=True)
class Rewind:
    """How to bring the global generators to where they stood: restore `state`, then load the `earlier` keys."""

    state: RandomState
    earlier: Sequence[Any]

    def apply(self, dataset: Any) -> None:
        self.state.restore()
        for key in self.earlier:
            with may_fail():  # an earlier sample may be bad as well
                child.load_again(dataset, key)


class Replayer:
    """Replays some faults of one dataset. The samples with the keys in `known_good` are likely to load."""

    def __init__(self, dataset: Any, known_good: Sequence[Any], histories: Histories) -> None:
        self._dataset = dataset
        self._known_good = known_good
        self._histories = histories
        self._good_traces: dict[Any, list[Trace]] = {}  # by cause and part of the dataset

    def replay(self, fault: Fault, key: Any, rewind: Rewind | None, blame_only: bool) -> Replayed:
        """Return a new finding for the fault, with its blame, and unless `blame_only` with its file and origin."""
        fault = dataclasses.replace(fault)
        history = self._histories.of(fault)

        # The first load has the random state of the one that failed, and the second shows what another state gives.
        if rewind is not None:
            rewind.apply(self._dataset)
        traces = [trace_of(self._dataset, key, fault.violates) for _ in range(2)]
        other_errors = [trace.error for trace in traces if trace.error is not None and not shows(fault, trace)]
        if len(other_errors) == len(traces):
            fault.add_detail(f"it could not be loaded again in a confined child: {error_text(other_errors[0])}")
            return Replayed(fault.finding, searched_for_files=False)

        get_good_traces = functools.partial(self._good_traces_for, fault, key)
        retrial = Retrial(fault, self._dataset, traces, get_good_traces)
        judgement = retrial.judge(
            find_transform=history.random_transform is None, comes_and_goes=history.comes_and_goes
        )
        if fault.finding.blame is None:
            fault.amend(blame=judgement.blame)
        if judgement.blame == "nothing":
            history.comes_and_goes = True
        if judgement.transform is not None:
            history.random_transform = transforms.name_of(judgement.transform)

        searched_for_files = False
        if judgement.trace is not None and not blame_only:
            always_fails = judgement.blame != "nothing"
            self._add_file_and_origin(fault, judgement.trace, get_good_traces(), always_fails)
            searched_for_files = True

        _name_random_transforms(fault, judgement, traces, history.random_transform)
        if judgement.trace is None:
            fault.amend(origin=fault.finding.origin or _NOT_REPRODUCED)
        elif judgement.blame == "nothing":
            fault.add_detail("it does not happen at every load, so something in it is random")
        return Replayed(fault.finding, searched_for_files, history.comes_and_goes, history.random_transform)

    def _part_of(self, key: Any) -> Any:
        """Return the dataset that has this sample, behind any `Subset` and `ConcatDataset`."""
        return innermost(self._dataset, key)[0]

    def _good_traces_for(self, fault: Fault, key: Any) -> list[Trace]:
        group = _cause_of(fault), id(self._part_of(key))
        if group not in self._good_traces:
            self._good_traces[group] = self._trace_good_samples(fault, key)
        return self._good_traces[group]

    def _trace_good_samples(self, fault: Fault, bad_key: Any) -> list[Trace]:
        """Return traces of samples that are free of the fault, from the bad one's part of the dataset if it has any."""
        keys = []
        for key in (*self._known_good, *patterns.keys_across(self._dataset, bad_key, 8)):
            if key != bad_key and key not in keys:
                keys.append(key)
        part = self._part_of(bad_key)
        keys.sort(key=lambda key: self._part_of(key) is not part)

        traces: list[Trace] = []
        for key in keys[:_MOST_TRIED]:
            if len(traces) == _GOOD_SAMPLES:
                break
            if traces and self._part_of(key) is not part:
                break
            trace = trace_of(self._dataset, key, fault.violates)
            if trace.error is not None:
                continue
            if not (can_be_checked(fault) and shows(fault, trace)):
                traces.append(trace)
        return traces

    def _add_file_and_origin(self, fault: Fault, bad: Trace, good_traces: list[Trace], always_fails: bool) -> None:
        """Add to the finding what `bad`, a load that shows the fault, gives beside the loads of good samples."""
        search = FileSearch(fault, self._dataset, bad, good_traces)
        evidence, drawn = search.find(always_fails)
        files.add_evidence(fault, evidence)
        if drawn:
            paths = " or ".join(source.path for source in drawn[:3])
            fault.amend(blame="nothing", help=(_DRAWN.format(path=paths),))

        source = _file_so_far(fault)
        if fault.aspect == "raised":
            origin.add_origin_of_exception(fault, source, bad, good_traces)
        elif fault.aspect != "other":
            origin.add_origin_of_odd_sample(fault, source, bad, good_traces)

        may_be_the_file = fault.finding.blame == "sample" and not fault.finding.transform
        if may_be_the_file and evidence is not None and evidence.file is not None:
            if search.is_proven_bad(evidence.file):
                fault.amend(blame="file")

        has_an_own_file = source is not None and not any(source.path in good.paths for good in good_traces)
        if fault.finding.blame != "nothing" and not has_an_own_file:
            _advise_on_a_bad_tail(fault, *innermost(self._dataset, bad.key))


def _file_so_far(fault: Fault) -> Source | None:
    """Return the file that the finding names, or else the one that the dataset lists for the sample."""
    if fault.finding.file is not None:
        return Source(fault.finding.file, fault.finding.member)
    if fault.listed:
        return Source(fault.listed)
    return None


def _name_random_transforms(fault: Fault, judgement: Judgement, traces: Sequence[Trace], name: str | None) -> None:
    """Name the random transform that causes the fault, or else list all that may.

    That one is looked for once for each cause, and its `name` stands for the later samples that are cleared alike.
    """
    by_name = {transforms.name_of(each): each for trace in traces for each in trace.random_transforms}
    if judgement.is_fine_without_chance and name in by_name:
        # The transform inside a RandomApply says more than the RandomApply does.
        if fault.finding.transform is None or not transforms.is_chain(by_name[name]):
            fault.amend(transform=name)
        fault.amend(origin=fault.finding.origin or f"made by {name}, at random")
        fault.amend(help=(_RANDOM_STEP.format(name=name),))
    elif judgement.blame == "nothing" and by_name and fault.finding.transform is None:
        fault.add_detail(f"its random transforms are {', '.join(by_name)}")


def _advise_on_a_bad_tail(fault: Fault, dataset: Any, key: Any) -> None:
    """Say so if the sample is one of several at the end that a `__len__` which is too long has let in."""
    if type(key) is not int:
        return
    if fault.finding.cause == "IndexError":
        path = None
    elif fault.aspect == "shape":
        path = fault.path
    else:
        return

    tail = None
    with may_fail():  # it loads other samples, which may raise or lack the field
        tail = patterns.bad_tail(dataset, key, path)
    if tail is not None:
        fault.amend(help=(tail.advice(dataset),))
