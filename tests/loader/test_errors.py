import errno
import io
import json
import pickle
import threading
import traceback
import urllib.error

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import safeloader
from examples import Made, Numbers, Stream, error_of, warned
from safeloader import SafeDataLoader, SampleError
from systems import needs_replay


def raising(error, at=5):
    def make(index):
        if index == at:
            raise error
        return index

    return Made(12, make)


def printed(error):
    return "".join(traceback.format_exception(error))


def test_the_error_keeps_class_attributes_and_traceback(workers):
    error = error_of(Numbers(unreadable=[9]), num_workers=workers)
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, FileNotFoundError)
        assert isinstance(each, SampleError)
        assert (each.errno, each.index, each.file, each.finding.check) == (errno.ENOENT, 9, "data/9.npy", "load")
        assert "in __getitem__" in printed(each.__cause__)
    assert str(error).startswith("sample 9 (data/9.npy) failed to load: FileNotFoundError")


def local_error():
    class Local(KeyError):
        def __init__(self, lock, code):
            self.lock, self.code = lock, code

    return Local(threading.Lock(), 7)


@pytest.mark.parametrize(
    ("original", "cls"),
    [
        (json.JSONDecodeError("bad", "doc", 0), json.JSONDecodeError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), UnicodeDecodeError),
        (local_error(), KeyError),
        (AssertionError(), AssertionError),
        (SyntaxError("broken PNG file"), SyntaxError),
        (urllib.error.HTTPError("url", 404, "Not Found", {}, io.BytesIO()), urllib.error.HTTPError),
    ],
)
def test_exceptions_that_torch_cannot_rebuild(original, cls, workers):
    error = error_of(raising(original), num_workers=workers)
    assert isinstance(error, cls)
    assert "SampleError: sample 5 " in printed(error)


def test_stopiteration_does_not_end_the_epoch(workers):
    assert not isinstance(error_of(raising(StopIteration()), num_workers=workers), StopIteration)


def test_huge_or_hostile_text_is_cut_and_stays_text(workers):
    error = error_of(raising(ValueError("\x1b[2J\n" + "x" * 10_000_000)), num_workers=workers)
    assert len(str(error)) < 1500
    assert len(printed(error)) < 8000
    assert "\x1b" not in printed(error)


def test_a_cyclic_sample(workers):
    sample = {}
    sample["again"] = sample
    assert "contains itself" in str(error_of([sample] * 4, num_workers=workers))


def test_the_iterator_goes_on_after_an_error(workers):
    batches = iter(SafeDataLoader(Numbers(12, odd=[1]), 4, num_workers=workers))
    with pytest.raises(SampleError):
        next(batches)
    assert len(list(batches)) == 2


def test_index_is_the_outer_key_and_the_message_has_the_inner_one():
    error = error_of(Subset(ConcatDataset([Numbers(10), Numbers(10, odd=[3])]), range(8, 20)))
    assert error.index == 5
    assert "index 3 of Numbers (datasets[1]" in str(error)


def test_a_stream_names_worker_and_position():
    error = error_of(Stream(Numbers(unreadable=[9])), num_workers=2, mode="warn")
    assert (error.index, error.finding.worker, error.finding.position) == (None, 1, 4)


def test_getitems_is_searched_for_the_culprit(workers):
    class Bulk(Numbers):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    assert error_of(Bulk(unreadable=[6]), num_workers=workers).index == 6


def test_source_names_the_file_and_may_itself_fail():
    assert error_of(Numbers(odd=[6]), source=lambda i: f"clips/{i}.wav").file == "clips/6.wav"
    error = error_of(Numbers(odd=[6]), source=lambda i: 1 / 0)
    assert (error.index, error.file) == (6, None)


@needs_replay
@pytest.mark.parametrize(
    "name", ["replay.Replayer.replay", "files.from_exception", "diagnoser.hint_for", "trace.Tracer.run"]
)
def test_a_failure_inside_diagnosis_does_not_hide_the_error(name, monkeypatch, workers):
    monkeypatch.setattr(f"safeloader._diagnose.{name}", lambda *arguments, **options: 1 / 0)
    monkeypatch.delenv("SAFELOADER_DEBUG")
    with warned() as findings:
        error = error_of(raising(KeyError("mine")), num_workers=workers)
    assert isinstance(error, KeyError)
    assert error.index == 5
    assert "ZeroDivisionError" in str([each.details for each in (*findings, error.finding)])


def test_good_data_is_loaded_once_and_never_diagnosed(monkeypatch):
    calls = []
    monkeypatch.setattr("os.fork", lambda: calls.append("fork"), raising=False)
    monkeypatch.setattr("sys.setprofile", calls.append)
    list(SafeDataLoader(Made(40, lambda i: calls.append(i) or torch.zeros(3)), 4, schema="3"))
    assert calls == list(range(40))


def test_an_unpicklable_batch_is_an_error_and_not_a_hang():
    dataset = Made(12, lambda i: {"x": i, "extra": threading.Lock() if i == 6 else None})
    error = error_of(dataset, num_workers=2, collate_fn=list)
    assert (error.finding.check, error.index, error.finding.field) == ("transfer", 6, "sample['extra']")


def test_a_finding_is_frozen_and_picklable():
    finding = error_of(Numbers(odd=[2])).finding
    assert isinstance(finding, safeloader.Finding)
    assert pickle.loads(pickle.dumps(finding)) == finding
    with pytest.raises(AttributeError):
        finding.index = 3


def test_a_finding_about_one_sample_ends_with_the_call_that_shows_it():
    samples = [torch.zeros(3 if index == 41 else 2) for index in range(64)]
    with pytest.raises(SampleError) as caught:
        list(SafeDataLoader(samples, 8))
    assert str(caught.value).endswith("  show:   safeloader.show(loader.dataset, [41], steps=True)")
