"""A stream's generator is looked into only after it has raised."""

import json
import pickle
import weakref

import numpy as np
import pytest
from torch.utils.data import IterableDataset

from examples import error_of, npy_files
from safeloader import SafeDataLoader

BAD = 13


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def test_what_a_generator_has_let_go_is_freed_within_the_batch(tmp_path):
    volumes, alive = [], []

    def record(volume):
        volumes.append(weakref.ref(volume))
        alive.append(sum(each() is not None for each in volumes))

    def crops():
        for path in npy_files(tmp_path):
            volume = np.load(path)
            record(volume)
            yield volume[0].copy()

    assert len(list(SafeDataLoader(Stream(crops), 12))) == 2
    assert max(alive) == 1


def root(array):
    if array.min() < 0:
        raise ValueError("math domain error")
    return np.sqrt(array)


def with_a_list_as_buffer(paths):
    buffer = []
    for path in paths:
        buffer.append(np.load(path))
        if len(buffer) == 4:
            yield root(buffer.pop(0))


def with_a_dict_as_buffer(paths):
    buffer = {}
    for number, path in enumerate(paths):
        old, buffer[number % 4] = buffer.get(number % 4), np.load(path)
        if old is not None:
            yield root(old)


def one_behind(paths):
    previous = None
    for path in paths:
        current = np.load(path)
        if previous is not None:
            yield root(previous)
        previous = current


def after_reading_another_file(paths):
    first = paths[0]
    with open(first, "rb") as file:
        file.read()
    for number in range(len(paths)):
        yield root(np.load(paths[number]))


def cropping(paths):
    for path in paths:
        volume = np.load(path)
        yield root(volume[0, :2] / 2)


def beside_a_mean(paths):
    mean_path = paths[0]
    for path in paths:
        yield root(np.load(path)) - np.load(mean_path)


@pytest.mark.parametrize(
    ("generate", "is_certain"),
    [
        (with_a_list_as_buffer, False),
        (with_a_dict_as_buffer, False),
        (one_behind, False),
        (after_reading_another_file, False),
        (cropping, True),
        (beside_a_mean, True),
    ],
)
def test_the_failing_file_is_named_where_the_frames_make_it_certain(generate, is_certain, tmp_path):
    paths = npy_files(tmp_path)
    np.save(paths[BAD], np.full((3, 4, 4), -1, np.float32))
    assert error_of(Stream(lambda: generate(paths))).file == (str(paths[BAD]) if is_certain else None)


@pytest.mark.parametrize("line", ['{"text": ', '{"title": "no text"}'])
def test_a_shard_of_lines_is_named_beside_a_vocabulary(line, tmp_path):
    (tmp_path / "vocabulary.json").write_text('{"a": 1}')
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text('{"text": "a"}\n' + (line if number == 1 else '{"text": "a"}'))

    def tokens():
        with open(tmp_path / "vocabulary.json") as words:
            vocabulary = json.load(words)
        for path in sorted(tmp_path.glob("*.jsonl")):
            with open(path) as lines:
                for line in lines:
                    yield vocabulary[json.loads(line)["text"]]

    assert error_of(Stream(tokens)).file == str(tmp_path / "1.jsonl")


def test_a_file_of_any_kind_is_named_if_it_is_one_of_the_streams_list(tmp_path):
    paths = [tmp_path / f"{number}.pkl" for number in range(4)]
    for number, path in enumerate(paths):
        path.write_bytes(pickle.dumps(number - 2))

    def inverses():
        for path in paths:
            yield 1 / pickle.loads(path.read_bytes())

    assert error_of(Stream(inverses)).file == str(paths[2])
