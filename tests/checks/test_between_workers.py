import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from examples import Made, Numbers, Stream, from_an_open_zip, warnings_of


def checks(dataset, **options):
    return [finding.check for finding in warnings_of(dataset, **{"num_workers": 2, **options})]


class Unsplit(IterableDataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __iter__(self):
        return map(self.make, range(self.size))


@pytest.mark.parametrize("size", [6, 100])
def test_workers_that_yield_the_same_stream(size):
    (finding,) = warnings_of(Unsplit(size, float), num_workers=2)
    assert finding.check == "duplicate-stream"
    assert "get_worker_info" in str(finding)


def test_streams_that_are_split_random_or_constant_are_no_alarm():
    assert (
        checks(Stream(Numbers(100))) == checks(Unsplit(50, lambda i: torch.rand(2))) == checks(Unsplit(50, bool)) == []
    )


class Noise:
    def __init__(self, generator, draw):
        self.generator, self.draw = generator, draw

    def __call__(self, index):
        return float(self.draw(self.generator))


@pytest.mark.parametrize(
    "noise",
    [
        Noise(np.random.default_rng(0), lambda generator: generator.random()),
        Noise(np.random.RandomState(0), lambda generator: generator.rand()),
        Noise(random.Random(0), lambda generator: generator.random()),
        Noise(torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
    ],
)
def test_a_generator_that_every_worker_has_a_copy_of(noise):
    (finding,) = warnings_of(Made(40, noise), num_workers=2)
    assert finding.check == "shared-rng"
    assert "Noise holds (dataset.make.generator)" in str(finding)


def test_a_generator_that_is_made_on_first_use():
    dataset = Made(40, lambda i: vars(dataset).setdefault("generator", random.Random(0)).random())
    assert checks(dataset) == ["shared-rng"]


def test_generators_that_are_reseeded_or_unused_are_no_alarm():
    def reseed(worker):
        get_worker_info().dataset.make.generator.seed(worker)

    assert checks(Made(40, Noise(random.Random(0), random.Random.random)), worker_init_fn=reseed) == []
    assert checks(Made(40, Noise(random.Random(0), lambda generator: 1))) == []


def test_a_file_whose_position_the_workers_share(tmp_path):
    with from_an_open_zip(tmp_path, 40) as dataset:
        assert checks(dataset, num_workers=1) == []
        findings = warnings_of(dataset, num_workers=2, on_error="drop", max_errors=40)
    assert any(each.check == "shared-handle" and "dataset.archive" in str(each) for each in findings)


def test_a_file_that_each_worker_opens_again_is_no_alarm(tmp_path):
    (tmp_path / "data").write_bytes(bytes(100))

    def reopen(worker):
        dataset.file = (tmp_path / "data").open("rb", buffering=0)

    dataset = Made(40, lambda i: len(dataset.file.read(1)))
    with (tmp_path / "data").open("rb") as dataset.file:
        assert checks(dataset, worker_init_fn=reopen) == []
