"""On good data, nothing differs from DataLoader: values, dtypes, strides, containers, order and random state."""

import collections
import copy
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader

from examples import Made, Numbers, Stream, assert_same
from safeloader import SafeDataLoader, SafeLoaderWarning
from systems import FORKSERVER

Pair = collections.namedtuple("Pair", "first second")


class Marked(torch.Tensor):
    pass


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def tensor_maker(shape, dtype, arrangement):
    def make():
        tensor = (torch.rand(shape) * 100).to(dtype)
        if arrangement == "reversed axes":
            return tensor.permute(*reversed(range(tensor.dim()))) if shape else tensor
        if arrangement == "channels last" and tensor.dim() == 3:
            return tensor.permute(2, 0, 1)
        if arrangement == "stepped" and shape:
            return tensor[::2]
        return tensor.as_subclass(Marked) if arrangement == "subclass" else tensor

    return make


def array_maker(shape, dtype, arrangement):
    def make():
        array = np.asarray(np.random.rand(*shape) * 100).astype(dtype)
        if arrangement == "channels last" and array.ndim == 3:
            return array.transpose(2, 0, 1)
        return (
            array.T if arrangement == "reversed axes" else array[::2] if arrangement == "stepped" and shape else array
        )

    return make


# The last two shapes make batches that are large enough for reused buffers.
shapes = st.sampled_from([(), (1,), (5,), (0, 3), (4, 3), (1, 4, 1), (4, 5, 3), (2, 3, 2, 2), (150, 130, 3), (70000,)])
arrangements = st.sampled_from(["plain", "plain", "reversed axes", "channels last", "stepped", "subclass"])
torch_dtypes = st.sampled_from(
    [getattr(torch, n) for n in ["float32", "float64", "bfloat16", "int64", "uint8", "bool", "complex64"]]
)
numpy_dtypes = st.sampled_from(["float32", "float64", "float16", "int64", "uint8", "bool", "complex128"])
fields = st.one_of(
    st.builds(tensor_maker, shapes, torch_dtypes, arrangements),
    st.builds(array_maker, shapes, numpy_dtypes, arrangements),
    st.sampled_from(
        [
            random.random,
            lambda: random.randrange(9),
            lambda: random.random() > 0.5,
            lambda: np.float32(random.random()),
            lambda: np.int16(random.randrange(9)),
            lambda: str(random.random()),
            lambda: b"bytes",
            lambda: [random.random(), random.random()],
        ]
    ),
)
CONTAINERS = [
    tuple,
    list,
    lambda items: Pair(items[0], items[-1]),
    lambda items: {f"key{place}": item for place, item in enumerate(items)},
    lambda items: collections.OrderedDict(enumerate(items)),
    lambda items: collections.UserDict(enumerate(items)),
]
samples = st.recursive(
    fields,
    lambda inner: st.builds(
        lambda container, makers: lambda: container([make() for make in makers]),
        st.sampled_from(CONTAINERS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)
options = st.fixed_dictionaries(
    {"batch_size": st.sampled_from([None, 1, 2, 5]), "shuffle": st.booleans(), "drop_last": st.booleans()}
)


def two_epochs(cls, dataset, **options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(7)
    loader = cls(dataset, **options)
    batches = [list(loader), list(loader)]
    return batches, random.random(), np.random.rand(), torch.rand(1)


def compare(dataset, **options):
    if options.get("batch_size", 1) is None:
        options.pop("drop_last", None)
    if isinstance(dataset, data.IterableDataset):
        options.pop("shuffle", None)
    assert_same(two_epochs(SafeDataLoader, dataset, **options), two_epochs(DataLoader, dataset, **options))


@seeded(250)
@given(samples, options, st.booleans())
def test_same_batches_without_workers(make, options, stream):
    dataset = Made(11, lambda index: make())
    compare(Stream(dataset) if stream else dataset, **options)


@seeded(40)
@given(samples, options, st.booleans(), st.integers(1, 2), st.booleans())
def test_same_batches_with_workers(make, options, stream, workers, persistent):
    dataset = Made(11, lambda index: make())
    compare(Stream(dataset) if stream else dataset, num_workers=workers, persistent_workers=persistent, **options)


@seeded(120)
@given(samples, options, st.booleans(), st.sampled_from([list, data.default_collate]), st.integers(0, 9))
def test_same_batches_under_a_custom_collate(make, options, stream, inner, dice):
    dataset = Made(11, lambda index: make())
    options = {**options, "batch_size": options["batch_size"] or 3, "num_workers": int(dice == 0)}
    compare(Stream(dataset) if stream else dataset, collate_fn=lambda batch: inner(batch[::-1]), **options)


@seeded(60)
@given(
    st.lists(st.tuples(shapes, torch_dtypes, arrangements), min_size=1, max_size=2),
    options,
    st.booleans(),
    st.integers(0, 7),
)
def test_same_batches_from_a_tensor_dataset(columns, options, subset, dice):
    dataset = data.TensorDataset(*(torch.stack([tensor_maker(*column)() for _ in range(9)]) for column in columns))
    if dice == 1:
        dataset.tensors = tuple(tensor.transpose(0, -1).contiguous().transpose(0, -1) for tensor in dataset.tensors)
    compare(data.Subset(dataset, [8, -2, 0, 0, 3]) if subset else dataset, num_workers=int(dice == 0), **options)


@seeded(40)
@given(st.sampled_from(["rows", "windows", "stepped", "two arrays", "reinterpreted"]), numpy_dtypes, options)
def test_same_batches_from_views_of_one_array(kind, dtype, options):
    table, other = (np.random.default_rng(seed).integers(0, 99, (12, 2, 130, 130)).astype(dtype) for seed in (0, 1))
    views = {
        "rows": lambda i: table[i],
        "windows": lambda i: table[i : i + 2],
        "stepped": lambda i: table[i, :, ::2],
        "two arrays": lambda i: (table if i % 3 else other)[i],
        "reinterpreted": lambda i: table[i].view(np.uint8),
    }
    torch.set_num_threads(2)
    try:
        compare(Made(11, views[kind]), **options)
    finally:
        torch.set_num_threads(1)


class Bulk(Numbers):
    def __getitems__(self, keys):
        return [self[key] + 100 for key in keys]


class Finished(Numbers):
    def __getitems__(self, keys):
        return {"x": torch.tensor(keys), "y": torch.tensor(keys) * 2}


def unchanged(batch):
    return batch


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Bulk(), {"batch_size": 5}),
        (data.Subset(Bulk(), [3, 1, 2]), {"batch_size": 2}),
        (Finished(), {"batch_size": 5, "collate_fn": unchanged}),
        (Numbers(), {"batch_sampler": [[0, 1], [5], [2, 2, 2]]}),
        (Numbers(), {"batch_size": 4, "sampler": data.WeightedRandomSampler([1.0] * 24, 30)}),
        (Numbers(), {"batch_size": 4, "sampler": torch.arange(8)}),
        (Numbers(odd=[3]), {"batch_size": 4, "collate_fn": unchanged}),
        (data.TensorDataset(torch.arange(9)), {"batch_size": None, "sampler": [[0, 1], [2, 3, 4]]}),
        ({"a": 1.0, "b": 2.0}, {"batch_size": 2, "sampler": ["b", "a"]}),
        (Made(6, lambda i: torch.eye(3).to_sparse()), {"batch_size": None}),
        (Made(6, lambda i: i if i % 2 else 0.5), {"batch_size": 2}),
        (Made(8, lambda i: np.eye(3)[::-1].T.copy().T if i % 3 else np.eye(3)), {"batch_size": 4}),
    ],
)
def test_unusual_but_right_loaders(dataset, options, workers):
    compare(dataset, num_workers=workers, **options)


def test_an_empty_dataset_has_the_same_epochs_and_a_warning(workers):
    with pytest.warns(SafeLoaderWarning, match="the dataset is empty"):
        compare([], batch_size=2, num_workers=workers)


def test_samples_that_require_grad_keep_their_graph():
    weight = torch.ones(70000, requires_grad=True)
    (batch,) = SafeDataLoader(Made(4, lambda i: weight * i), batch_size=4)
    batch.sum().backward()
    assert weight.grad[0] == 6


@pytest.mark.parametrize("method", ["spawn", FORKSERVER])
def test_other_start_methods(method):
    dataset = Numbers(unreadable=[9])
    loader = SafeDataLoader(dataset, 4, num_workers=1, multiprocessing_context=method, source=lambda i: f"source/{i}")
    batches = iter(loader)
    assert_same([next(batches), next(batches)], list(DataLoader(Numbers(8), 4)))
    with pytest.raises(FileNotFoundError) as caught:
        next(batches)
    assert (caught.value.index, caught.value.finding.files) == (9, ("source/9", "data/9.npy"))
    assert len(list(batches)) == 3


def test_a_loader_inside_a_dataset(workers):
    dataset = Made(4, lambda i: sum(batch.sum() for batch in SafeDataLoader(Numbers(i + 2), 2)))
    compare(dataset, batch_size=2, num_workers=workers)


def test_it_is_a_dataloader():
    loader = SafeDataLoader(Numbers(), 4, schema="3")
    assert isinstance(loader, DataLoader)
    assert isinstance(iter(loader), type(iter(DataLoader(Numbers()))))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_keeps_its_checks(duplicate):
    with pytest.raises(RuntimeError, match=r"expected \[4\]"):
        list(duplicate(SafeDataLoader(Numbers(), 4, schema="4")))


def test_the_profiler_sees_the_loader():
    with torch.profiler.profile() as profile:
        list(SafeDataLoader(Numbers(), 4))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.events())


def test_indices_are_those_of_the_last_batch(workers):
    loader = SafeDataLoader(Numbers(), 5, shuffle=True, num_workers=workers)
    for batch in loader:
        assert loader.indices == batch[:, 0].tolist()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mode": "loud"}, ValueError, "'strict', 'warn', 'off'"),
        ({"on_error": "skip"}, ValueError, "'raise', 'replace', 'drop'"),
        ({"ignore": "nonfinite"}, ValueError, "did you mean 'non-finite'"),
        ({"max_errors": -1}, ValueError, "max_errors is -1"),
        ({"source": ["a.npy"]}, TypeError, "function from index to path"),
        ({"shema": "3"}, TypeError, "did you mean 'schema'"),
    ],
)
def test_a_wrong_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        SafeDataLoader(Numbers(), **options)
