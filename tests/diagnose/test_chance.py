"""A fault that a random transform causes is no sample's. One that was there before it still is."""

import random
import subprocess
import types

import numpy as np
import pytest
import torch

from examples import Made, Numbers, error_of, npy_files, warned
from safeloader import exclude, scan
from systems import needs_replay

v2 = pytest.importorskip("torchvision.transforms.v2")

SIZE, BAD = 40, 13
GENERATOR = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


class Spoiler:
    """It applies `spoil` to nine in ten of its inputs, so a fault nearly always recurs."""

    def __init__(self, spoil, draw=random.random):
        self.spoil, self.draw = spoil, draw

    def __call__(self, image):
        return self.spoil(image) if self.draw() < 0.9 else image


class Augmented(Made):
    def __init__(self, make, *steps):
        super().__init__(SIZE, make)
        self.transform = v2.Compose([v2.RandomHorizontalFlip(), *steps, v2.RandomVerticalFlip()])

    def __getitem__(self, index):
        return self.transform(self.make(index)), index


def clean(index):
    return torch.full((3, 8, 8), 0.5)


def is_not_blank(sample):
    return bool(sample[0].any())


def scanned(dataset, **options):
    return scan(dataset, num_workers=0, progress=False, **options)


FAULTS = {
    "rule": (torch.zeros_like, {"validate": is_not_blank}),
    "range": (lambda image: image + 1, {"schema": ("float[3, H, W] in 0..1", None)}),
    "shape": (lambda image: image[:1], {"schema": ("float[3, H, W]", None)}),
    "nan": (lambda image: image * torch.nan, {"schema": ("float[3, H, W] finite", None)}),
    "exception": (lambda image: image[99], {}),
}
DRAWS = {
    "global": random.random,
    "the module's": lambda: GENERATOR.random(),
    "unseeded": lambda: np.random.default_rng().random(),
}


@needs_replay
@pytest.mark.parametrize(("fault", "draw"), [*((fault, "global") for fault in FAULTS), *(("rule", d) for d in DRAWS)])
def test_a_random_transform_is_named_and_no_sample_is_blamed(fault, draw):
    spoil, options = FAULTS[fault]
    dataset = Augmented(clean, Spoiler(spoil, DRAWS[draw]))
    report = scanned(dataset, **options)
    assert len(report.findings) > SIZE / 2
    assert {finding.blame for finding in report.findings} == {"nothing"}
    assert {finding.transform for finding in report.findings} - {None} == {"Spoiler"}
    finding = error_of(dataset, **options).finding
    assert (finding.blame, finding.transform) == ("nothing", "Spoiler")
    assert "__call__" not in vars(v2.RandomHorizontalFlip)


def test_randomness_inside_getitem_blames_no_sample():
    report = scanned(Made(SIZE, lambda i: (clean(i) * (random.random() > 0.9), i)), validate=is_not_blank)
    assert {finding.blame for finding in report.findings} == {"nothing"}


class Crops(Made):
    """Every sample is good, and its crop fails where `draw(dataset)` gives less than 0.7."""

    def __init__(self, draw):
        super().__init__(SIZE, clean)
        self.draw = draw
        self.generators = {"crop": np.random.default_rng(0)}
        self.config = types.SimpleNamespace(generator=np.random.default_rng(0))
        self.method = np.random.default_rng(0).random

    def __getitem__(self, index):
        if self.draw(self) < 0.7:
            raise ValueError("empty crop")
        return self.make(index)


DEEP_DRAWS = {
    "in a dict": lambda dataset: dataset.generators["crop"].random(),
    "in a config": lambda dataset: dataset.config.generator.random(),
    "behind a method": lambda dataset: dataset.method(),
}


@pytest.mark.parametrize("draw", DEEP_DRAWS)
def test_a_generator_deep_inside_the_dataset_blames_no_sample(draw):
    report = scanned(Crops(DEEP_DRAWS[draw]))
    assert len(report.findings) > SIZE / 2
    assert {finding.blame for finding in report.findings} == {"nothing"}


def test_randomness_that_is_not_seen_blames_no_sample():
    # Each sample fails so many times in a row, and then loads. No generator shows that.
    failures = {3: 4, 9: 20, 30: 20}

    def make(index):
        if failures.get(index):
            failures[index] -= 1
            raise ValueError("empty crop")
        return 1 / (index - BAD)

    blames = {finding.index: finding.blame for finding in scanned(Made(SIZE, make)).findings}
    assert blames == {3: "nothing", 9: "nothing", BAD: "sample", 30: "nothing"}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("inline", [False, True])
def test_a_sample_that_is_bad_before_the_random_steps_is_proven_so(fault, inline):
    spoil, options = FAULTS[fault]
    bad = range(1, SIZE, 4)

    def make(index):
        image = clean(index) * (random.uniform(0.9, 1) if inline else 1)
        return spoil(image) if index in bad else image

    dataset = Augmented(make, v2.RandomCrop(6))
    report = scanned(dataset, **options)
    assert [(finding.index, finding.blame) for finding in report.findings] == [(index, "sample") for index in bad]


def test_the_bad_sample_is_told_from_those_that_the_same_rule_refuses_by_chance():
    dataset = Augmented(lambda i: clean(i) * (i != BAD), Spoiler(torch.zeros_like))
    report = scanned(dataset, validate=is_not_blank)
    with warned():
        assert set(range(SIZE)) - set(exclude(dataset, report).indices) == {BAD}


@needs_replay
def test_a_nan_that_a_crop_often_misses_is_the_files(tmp_path):
    paths, image = npy_files(tmp_path, SIZE, (3, 8, 8)), clean(0).numpy()
    image[:, 0] = np.nan
    np.save(paths[BAD], image)
    dataset = Augmented(lambda i: torch.from_numpy(np.load(paths[i])), v2.RandomCrop(7))
    findings = []
    for seed in range(8):
        torch.manual_seed(seed)
        findings += scanned(dataset).findings
    assert {(finding.file, finding.blame) for finding in findings} == {(str(paths[BAD]), "file")}


def test_a_damaged_file_is_proven_though_other_samples_mix_it_in(tmp_path):
    paths = npy_files(tmp_path)
    paths[BAD].write_bytes(b"")
    report = scanned(Made(24, lambda i: np.load(paths[i]) + np.load(random.choice(paths))))
    assert [finding.index for finding in report.findings if finding.blame != "nothing"] == [BAD]


@pytest.mark.parametrize("can_fork", [True, False])
def test_a_scan_proves_every_bad_sample(can_fork, monkeypatch):
    if not can_fork:
        monkeypatch.setattr("safeloader._diagnose.child.why_no_fork", lambda: "a replay needs Linux")
    report = scanned(Numbers(300, nan=range(0, 300, 10), odd=range(1, 300, 10)))
    assert [finding.blame for finding in report.findings] == ["sample"] * 60


@needs_replay
def test_a_scan_proves_a_sample_whose_load_starts_a_process():
    def make(index):
        subprocess.run(["true"], check=True)
        return 1 / (index - BAD)

    assert [(finding.index, finding.blame) for finding in scanned(Made(24, make)).findings] == [(BAD, "sample")]
