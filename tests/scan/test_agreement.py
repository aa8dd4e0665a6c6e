"""The loader and `scan` run one engine, and so blame the same samples."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from examples import Made, Numbers, Stream, error_of, warned, warnings_of
from safeloader import SafeDataLoader, Schema, scan

FAULTS = {
    "raises": lambda row: 1 / 0,
    "nan": lambda row: {**row, "x": row["x"] * math.nan},
    "shape": lambda row: {**row, "x": torch.zeros(5, 3)},
    "dtype": lambda row: {**row, "x": row["x"].double()},
    "range": lambda row: {**row, "y": 99},
    "lacks a key": lambda row: {"x": row["x"]},
    "none": lambda row: None,
}
COLLATES = [None, lambda rows: (pad_sequence([row["x"] for row in rows]), [row["y"] for row in rows])]


class InBulk(Made):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


@settings(max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    # In its first batch the loader cannot know which samples are the usual ones.
    faults=st.dictionaries(st.integers(2, 11), st.sampled_from(sorted(FAULTS)), max_size=6),
    offset=st.integers(0, 7),
    batch_size=st.sampled_from([4, 8, 16]),
    schema=st.sampled_from([None, {"x": "float32[4, 2]", "y": "int[] in 0..9"}]),
    collate=st.sampled_from(COLLATES),
    kind=st.sampled_from([Made, InBulk]),
)
def test_they_blame_the_same_samples(faults, offset, batch_size, schema, collate, kind):
    def make(index):
        row = {"x": torch.full((4, 2), float(index)), "y": index % 10}
        return FAULTS[faults[index // 8]](row) if index % 8 == offset and index // 8 in faults else row

    options = {"schema": schema, "collate_fn": collate, "on_error": "drop", "max_errors": math.inf}
    loader = SafeDataLoader(kind(96, make), batch_size, **options)
    report = scan(loader, num_workers=0, progress=False, replay=False)
    with warned():
        list(loader)
    assert sorted({finding.index for finding in loader.findings}) == report.bad_indices


def test_a_field_with_two_common_lengths_blames_no_sample():
    rows = [torch.rand(3 if i * 37 % 100 < 60 else 4) for i in range(200)]
    assert error_of(rows, batch_size=32).index is None
    assert scan(rows, num_workers=0, progress=False).bad_indices == []
    assert Schema.infer(rows) == Schema("float32[_]")


class PadsEachBatch(Made):
    def __getitems__(self, keys):
        return list(pad_sequence([self[key] for key in keys], batch_first=True))


def test_the_survivors_of_a_batch_that_pads_are_loaded_together():
    dataset = PadsEachBatch(128, lambda i: torch.ones(3 + i % 47) if i != 76 else 1 / 0)
    assert [finding.index for finding in warnings_of(dataset, batch_size=8, on_error="replace")] == [76]
    assert [each.index for each in scan(DataLoader(dataset, 8), progress=False).findings] == [76]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("size", "drop_last", "fails"), [(327, False, True), (327, True, False), (326, False, False)])
def test_the_short_last_batch_is_tried(size, drop_last, fails, stream):
    def even(samples):
        assert len(samples) % 2 == 0
        return default_collate(samples)

    dataset = Stream(Numbers(size)) if stream else Numbers(size)
    report = scan(DataLoader(dataset, 32, collate_fn=even, drop_last=drop_last), progress=False)
    assert [(each.check, each.index, each.position) for each in report.findings] == [("collate", None, None)] * fails


def test_a_samplers_own_order_is_kept():
    lengths = [1 + index * 7 % 30 for index in range(30)]
    longest_first = sorted(range(30), key=lambda index: -lengths[index])
    loader = DataLoader(
        list(map(torch.zeros, lengths)), 4, sampler=longest_first, collate_fn=torch.nn.utils.rnn.pack_sequence
    )
    assert scan(loader, progress=False).findings == []


def test_a_scan_that_a_streams_exception_ends_is_partial():
    assert scan(Stream(Numbers(300, unreadable=[80])), progress=False).partial
    assert not scan(Stream(Numbers(300)), progress=False).partial


def test_a_batch_sampler_that_draws_a_key_again_keeps_its_batches_whole():
    batches = [[0, 1, 2, 3], [2, 3, 4, 5], [5, 6, 7, 0]]
    loader = DataLoader(
        Numbers(8, nan=[3]), batch_sampler=batches, collate_fn=lambda rows: torch.stack(rows).view(4, 3)
    )
    assert [(each.check, each.index) for each in scan(loader, progress=False).findings] == [("non-finite", 3)]
