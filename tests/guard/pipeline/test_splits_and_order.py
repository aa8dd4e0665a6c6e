"""Each silent fault, beside the right programs that resemble it."""

import copy
import gc
import os
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, SubsetRandomSampler, TensorDataset

from examples import Made, Net, Stream, warned
from safeloader import SafeDataLoader, guard


class Run:
    def __init__(self, model=None):
        self.model = model or nn.Sequential(nn.Flatten(), nn.LazyLinear(4))
        self.model(torch.rand(2, 3, 4, 4)) if model is None else None
        self.handle, self.optimizer = guard(self.model), torch.optim.AdamW(self.model.parameters())

    def train(self, data, change=lambda x: x, **options):
        loader = data if isinstance(data, SafeDataLoader) else SafeDataLoader(data, 8, **options or {"shuffle": True})
        with warned():
            for x, *_ in loader:
                self.optimizer.zero_grad()
                self.model.train()(change(x)).square().mean().backward()
                self.optimizer.step()
        return self

    def evaluate(self, data, change=lambda x: x, **options):
        with warned(), torch.no_grad():
            for x, *_ in SafeDataLoader(data, 8, **options):
                self.model.eval()(change(x))
        return self

    @property
    def checks(self):
        return [finding.check for finding in self.handle.findings if finding.check != "not-checked"]


def images(labels=None, size=96):
    return TensorDataset(torch.rand(size, 3, 4, 4), torch.arange(size) % 4 if labels is None else labels)


def part(data, start, stop):
    return Subset(data, range(start, stop))


@pytest.fixture
def folder(tmp_path):
    torchvision, image = pytest.importorskip("torchvision"), pytest.importorskip("PIL.Image")

    def make(name, classes="abcd", *steps):
        for label in classes:
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            for number in range(8):
                image.fromarray(np.random.randint(256, size=(4, 4, 3), dtype="u1")).save(
                    tmp_path / name / label / f"{number}.png"
                )
        chain = torchvision.transforms.Compose([torchvision.transforms.ToTensor(), *steps])
        return torchvision.datasets.ImageFolder(tmp_path / name, chain)

    return make


def test_an_overlap_is_counted():
    run = Run().train(part(data := images(), 0, 64)).evaluate(part(data, 56, 96))
    (finding,) = run.handle.findings
    assert (finding.check, "8 of the 40" in finding.problem, "0, 1, 2, 3, 4" in finding.details[0]) == (
        "split-overlap",
        True,
        True,
    )


def test_an_overlap_through_samplers_copies_and_concatenation():
    data = images()
    first, second = SubsetRandomSampler(range(64)), SubsetRandomSampler(range(56, 96))
    assert Run().train(data, sampler=first).evaluate(data, sampler=second).checks == ["split-overlap"]
    assert Run().train(part(data, 0, 64)).evaluate(part(copy.deepcopy(data), 56, 96)).checks == ["split-overlap"]
    assert Run().train(ConcatDataset([images(), part(data, 0, 64)])).evaluate(part(data, 56, 96)).checks == [
        "split-overlap"
    ]


def test_an_overlap_by_file(folder, tmp_path):
    run = Run().train(part(folder("all"), 0, 20)).evaluate(part(folder("all"), 16, 32))
    assert (run.checks, os.path.join("c", "0.png") in run.handle.findings[0].details[0]) == (["split-overlap"], True)

    class Listed(Made):
        def __init__(self, names):
            super().__init__(len(names), lambda index: [torch.rand(3, 4, 4)])
            self.root, self.names = str(tmp_path / "all"), names

    names = [f"{label}/{number}.png" for label in "abcd" for number in range(8)]
    assert Run().train(Listed(names[:20])).evaluate(Listed(names[16:])).checks == ["split-overlap"]
    assert Run().train(Listed(names[:16])).evaluate(Listed(names[16:])).checks == []


@pytest.mark.parametrize("evaluated", [(64, 96), (10, 30), (0, 64), (0, 96)])
def test_splits_that_are_apart_inside_or_around(evaluated):
    assert Run().train(part(data := images(), 0, 64)).evaluate(part(data, *evaluated)).checks == []


def test_continual_learning_with_a_replay_buffer():
    run = Run().train(part(data := images(), 0, 32)).evaluate(part(data, 80, 96))
    assert run.train(part(data, 24, 64)).evaluate(part(data, 0, 32)).checks == []


def test_a_model_that_is_reset_for_another_random_split():
    run = Run().train(part(data := images(), 0, 64)).evaluate(part(data, 64, 96)).train(part(data, 0, 64))
    run.model[1].reset_parameters()
    assert run.evaluate(part(data, 48, 80)).checks == []


def test_classes_that_are_numbered_differently(folder):
    assert Run().train(folder("train")).evaluate(folder("val", "acd")).checks == ["class-mismatch"]
    assert Run().train(folder("train")).evaluate(folder("first", "abc")).checks == []
    assert Run().train(folder("train")).evaluate(folder("other", "cxyz")).checks == []
    mended = folder("val", "acd")
    mended.samples = [(path, "abcd".index(path.split(os.sep)[-2])) for path, _ in mended.samples]
    assert Run().train(folder("train")).evaluate(mended).checks == []


@pytest.mark.parametrize("side", ["training", "evaluation"])
def test_the_transform_that_one_side_lacks_is_named(side, folder):
    normalise = pytest.importorskip("torchvision").transforms.Normalize([0.5] * 3, [0.5] * 3)
    run = Run().train(folder("train", "abcd", *[normalise] * (side != "training")))
    (finding,) = run.evaluate(folder("val", "abcd", *[normalise] * (side == "training"))).handle.findings
    assert (finding.check, finding.origin) == ("input-scale", f"the {side} transforms lack Normalize")


@pytest.mark.parametrize(
    ("change", "wrong"),
    [
        (lambda x: x * 255, True),
        (lambda x: (x - 0.5) / 0.25, True),
        (lambda x: x + torch.randn_like(x), False),
        (lambda x: x * 0.3, False),
    ],
)
def test_a_loop_that_changes_only_the_training_inputs(change, wrong):
    assert Run().train(images(), change).evaluate(images()).checks == ["input-scale"] * wrong
    assert Run().train(images(), change).evaluate(images(), change).checks == []


def standardised(x):
    return (x - 0.5) / 0.25


def standardised_in_place(x):
    return x.sub_(0.5).div_(0.25)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_scaling_in_place_counts(context):
    def checks(in_training, in_evaluation):
        run = Run().train(images(), in_training)
        with context():
            return run.evaluate(images(), in_evaluation).checks

    assert checks(standardised, standardised_in_place) == checks(standardised_in_place, standardised) == []
    assert checks(standardised_in_place, torch.clone) == checks(torch.clone, standardised_in_place) == ["input-scale"]


def test_an_input_that_needs_gradients_counts():
    assert Run().train(images(), lambda x: (255 * x).requires_grad_()).evaluate(images()).checks == ["input-scale"]


def test_a_loop_that_makes_up_for_a_transform(folder):
    normalise = pytest.importorskip("torchvision").transforms.Normalize(0.5, 0.25)

    def findings(in_training, in_evaluation):
        run = Run().train(folder("train", "abcd", normalise), in_training)
        return run.evaluate(folder("val"), in_evaluation).handle.findings

    assert findings(torch.clone, standardised_in_place) == []
    assert findings(lambda x: x + 2 * torch.randn_like(x), standardised) == []
    assert [each.origin for each in findings(torch.clone, lambda x: 255 * x)] == [None]
    assert [each.origin for each in findings(lambda x: 2 * x, lambda x: 2 * x)] == [
        "the evaluation transforms lack Normalize"
    ]


def test_noise_in_the_shape_of_the_batch_is_not_judged():
    assert Run().train(images()).evaluate(images(), lambda x: 80 * torch.randn_like(x)).checks == []
    assert Run().train(images()).evaluate(images(), lambda x: 80 * x).checks == ["input-scale"]


@pytest.mark.parametrize(("factors", "wrong"), [((80, 10, 1), False), ((80, 80), True)])
def test_of_several_calls_for_one_batch_the_last_is_judged(factors, wrong):
    run = Run().train(images())
    with warned(), torch.no_grad():
        for labels in SafeDataLoader(torch.arange(48), 8):
            for factor in factors:
                run.model(factor * torch.rand(len(labels), 3, 4, 4))
    assert run.checks == ["input-scale"] * wrong


def test_columns_of_many_sizes_in_batches_of_two_sizes():
    def table():
        return TensorDataset(torch.randn(256, 100) * torch.logspace(0, 4, 100))

    run = Run(nn.Linear(100, 2)).train(SafeDataLoader(table(), 64, shuffle=True))
    assert run.evaluate(table()).checks == []
    assert run.evaluate(table(), lambda x: x / 100).checks == ["input-scale"]


@pytest.mark.parametrize("size", [8, 96])
def test_the_scale_on_a_device_is_judged_once_its_values_have_arrived(size, monkeypatch):
    has_arrived = False
    monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: True)
    monkeypatch.setattr("safeloader._guard.compat.send_to_cpu", lambda tensor: (tensor.detach(), lambda: has_arrived))
    run = Run().train(images()).evaluate(images(size=size), lambda x: 255 * x)
    assert run.checks == []
    has_arrived = True
    assert run.train(images()).checks == ["input-scale"]


def test_a_dataset_of_many_parts_takes_little_memory():
    clips = [Made(64, lambda index: [torch.rand(3, 4, 4)]) for _ in range(1000)]
    run = Run().train(images())
    loader = SafeDataLoader(ConcatDataset(clips), 8, shuffle=True)
    (x,) = next(batches := iter(loader))
    tracemalloc.start()
    try:
        run.model(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * len(loader.dataset)
    assert run.evaluate(ConcatDataset([clips[7], Made(8, clips[0].make)])).checks == ["split-overlap"]
    del batches


def test_neither_a_dataset_nor_its_list_of_files_is_kept_alive(folder):
    class Label(int):
        def __del__(self):
            freed.append(self)

    freed = []
    data = folder("all")
    data.samples = data.imgs = [(path, Label(label)) for path, label in data.samples]
    data.class_to_idx = {}
    run, dataset = Run().train(part(data, 0, 20)), weakref.ref(data)
    del data
    gc.collect()
    assert dataset() is None
    assert len(freed) >= 28  # one label of each class may stand for its folder
    assert run.evaluate(part(folder("all"), 16, 32)).checks == ["split-overlap"]


def test_a_dataset_at_the_address_of_a_dead_one_is_another():
    data = Made(96, lambda index: [torch.rand(3, 4, 4)])
    run = Run().train(part(data, 0, 64))
    for _ in range(20):
        del data
        gc.collect(0)
        data = Made(96, lambda index: [torch.rand(3, 4, 4)])
        run.evaluate(part(data, 56, 96))
    assert run.checks == []


@pytest.mark.parametrize("told", [False, True])
def test_set_epoch(told):
    run, loader = Run(), SafeDataLoader(data := images(), 8, sampler=DistributedSampler(data, 2, 1))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch * told)
        run.train(loader)
    assert run.checks == ([] if told else ["same-order"])


def test_an_order_that_is_repeated_in_evaluation_or_after_a_look_at_one_batch():
    sampler = DistributedSampler(data := images(), 2, 1)
    run = Run().evaluate(data, sampler=sampler).evaluate(data, sampler=sampler)
    run.model.train()(next(iter(SafeDataLoader(data, 8, sampler=sampler)))[0])
    assert run.train(data, sampler=sampler).checks == []


@pytest.mark.parametrize("classes", [2, 6])
def test_sorted_labels(classes):
    data = images(torch.arange(96) * classes // 96)
    assert Run().train(data, shuffle=False).checks == ["sorted-labels"]
    assert Run().train(data).evaluate(data).checks == []
    assert Run().train(Stream(data), shuffle=False).checks == ["sorted-labels"] * (classes == 6)


def test_orders_that_are_not_by_class():
    x, rising = torch.rand(96, 3, 4, 4), torch.arange(96) // 24
    assert Run().train(TensorDataset(x, torch.arange(96) % 4, rising), shuffle=False).checks == []
    assert Run().train(TensorDataset(x, rising % 2), shuffle=False).checks == []
    assert Run().train(TensorDataset(x, torch.arange(96)), shuffle=False).checks == []
    recurrent = Net(lambda m, x: m.rnn(x.flatten(1))[0], rnn=nn.GRU(48, 4))
    assert Run(recurrent).train(TensorDataset(x, rising), shuffle=False).checks == []


def reload(run):
    run.model.load_state_dict(copy.deepcopy(run.model.state_dict()))
    return run


def test_a_checkpoint_keeps_its_classes_and_scale(folder):
    assert reload(Run().train(folder("train"))).evaluate(folder("test", "acd")).checks == ["class-mismatch"]
    assert reload(Run().train(images())).evaluate(images(), lambda x: 255 * x).checks == ["input-scale"]


def test_a_baseline_evaluation_after_a_reset():
    run = Run().train(part(data := images(), 0, 64)).evaluate(part(data, 64, 96))
    assert reload(run).evaluate(part(data, 48, 80)).checks == []


def test_pseudo_labelling():
    pool = part(data := images(), 32, 96)
    assert Run().train(part(data, 0, 32)).evaluate(pool).train(part(data, 0, 48)).evaluate(pool).checks == []


def test_an_overlap_through_a_wrapper():
    first = Made(64, lambda index: first.subset[index])
    first.subset = part(data := images(), 0, 64)
    assert Run().train(first).evaluate(part(data, 56, 96)).checks == ["split-overlap"]


def test_each_shard_has_its_own_sampler():
    run = Run()
    for shard in (images(), images()):
        run.train(shard, sampler=DistributedSampler(shard, 2, 0))
    assert run.checks == []


def test_an_evaluation_that_begins_with_a_quiet_class():
    held = images()
    held.tensors[0][:32] /= 100
    assert Run().train(images()).evaluate(held).checks == []


def test_a_step_that_cannot_be_looked_into_may_normalize(folder):
    normalize = pytest.importorskip("torchvision.transforms").Normalize(0.5, 0.25)
    run = Run().train(folder("train", "abcd", normalize)).evaluate(folder("test", "abcd", lambda x: normalize(x) / 2))
    assert run.checks == []


def test_training_on_the_good_class_alone(folder):
    assert Run().train(folder("train", "g")).evaluate(folder("test", "dg")).checks == []


@pytest.mark.parametrize("backward", [False, True])
def test_a_sorted_pass_trains_only_if_it_has_a_backward_call(backward):
    run = Run()
    with warned():
        for x, _ in SafeDataLoader(images(torch.arange(96) // 24), 8):
            loss = run.model(x).sum()
            if backward:
                loss.backward()
    assert run.checks == ["sorted-labels"] * backward
