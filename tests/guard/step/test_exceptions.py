"""An exception of the training step is traced to its sample, or to what is at fault in its place."""

import copy
import functools
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from steps import ODD, Reader, ahead, failure, mlp, pad, rows, sort_and_pad, texts, train
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

from examples import Made, Net, python, warned
from safeloader import Finding, Report, SafeDataLoader, explain, guard

BATCH = tuple(range(40, 48))


def label(value):
    return lambda x, y: (x, value)


def test_the_exception_keeps_its_class_and_arguments(workers):
    with pytest.raises(IndexError) as caught:
        train(mlp(), rows(label(17)), num_workers=workers)
    finding = caught.value.finding
    assert (type(caught.value), caught.value.args) == (IndexError, ("Target 17 is out of bounds.",))
    assert (finding.check, finding.index, finding.field) == ("out-of-range", ODD, "sample[1]")
    assert (finding.layer, finding.batch_indices, finding.epoch, finding.batch) == ("CrossEntropyLoss", BATCH, 0, 5)


LOOPS = {
    "plain": iter,
    "ahead": ahead,
    "all fetched first": lambda batches: [[field.clone() for field in batch] for batch in batches],
    "normalised and ahead": lambda batches: ((x * 2 - 1, y) for x, y in ahead(batches)),
    "cast": lambda batches: ((x.half().float(), y) for x, y in batches),
    "halved": lambda batches: (half for x, y in batches for half in zip(x.chunk(2), y.chunk(2))),
    "reversed": lambda batches: ((x.flip(0), y.flip(0)) for x, y in batches),
}


@pytest.mark.parametrize("loss", [None, F.cross_entropy], ids=["module", "function"])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_right_batch_is_found(loop, loss):
    finding = failure(mlp(), rows(label(-1)), loss, LOOPS[loop])
    assert (finding.index, finding.batch_indices) == (ODD, BATCH)


def test_a_label_that_the_loop_has_shifted():
    samples = [(x, y + 1) for x, y in rows(label(-1))]
    finding = failure(mlp(), samples, through=lambda batches: ((x, y - 1) for x, y in batches))
    assert (finding.index, "computes" in finding.details[0]) == (ODD, True)


def test_a_value_that_the_loop_draws_is_no_samples():
    def with_times(batches):
        for number, (x, _) in enumerate(batches):
            yield x, torch.randint(4, (8,)).index_fill(0, torch.tensor([2]), 900 * (number == 5))

    finding = failure(mlp(), rows(), through=with_times)
    assert (finding.check, finding.index) == ("out-of-range", None)


def test_two_loaders_at_once():
    guard(model := mlp())
    with pytest.raises(IndexError) as caught:
        for (x, y), (other, _) in zip(SafeDataLoader(rows(label(-1)), 8), SafeDataLoader(rows(), 8, shuffle=True)):
            out, _ = model(x), model(other)
            F.cross_entropy(out, y)
    assert (explain(caught.value).index, caught.value.finding.batch_indices) == (ODD, BATCH)


def test_a_column_of_ids_beside_others_that_may_hold_the_value():
    ids = torch.stack([torch.full((64,), 70), torch.arange(64) % 50], 1)
    ids[ODD, 1] = 70
    model = Net(lambda m, x: m.users(x[:, 0]) + m.items(x[:, 1]), users=nn.Embedding(99, 4), items=nn.Embedding(50, 4))
    finding = failure(model, TensorDataset(ids, torch.zeros(64).long()))
    assert (finding.index, finding.layer) == (ODD, "items")


def test_one_of_many_classes_is_no_slip():
    data = TensorDataset(torch.randn(1010, 6), torch.arange(1010) % 101)
    assert failure(nn.Linear(6, 100), data).index is None


def test_a_bug_of_the_loop_is_not_the_only_samples_fault():
    guard(model := mlp())
    with pytest.raises(RuntimeError) as caught:
        for number, (x, _) in enumerate(SafeDataLoader(rows())):
            out = model(x)
            if number == 9:
                out.numpy()
    assert explain(caught.value).index is None


def test_a_batch_that_cannot_be_told_is_not_guessed():
    scrambled = lambda batches: ((torch.randn_like(x), y * 3 - 9) for x, y in ahead(batches))  # noqa: E731
    finding = failure(mlp(), [(x, 3) for x, _ in rows()[:-1]] + [(torch.randn(6), 4000)], through=scrambled)
    assert (finding.check, finding.index, finding.batch_indices) == ("out-of-range", None, ())


@pytest.mark.parametrize("collate", [pad, sort_and_pad])
def test_a_token_past_the_table(collate, workers):
    finding = failure(Reader(), texts(torch.tensor([3, 9, 50, 4, 4, 7])), collate_fn=collate, num_workers=workers)
    assert (finding.index, finding.layer) == (ODD, "tokens")
    assert "the value 50" in finding.problem and "position 2 " in finding.details[0]


def test_a_last_token_is_not_taken_for_padding():
    odd = torch.cat([torch.randint(1, 50, (17,)), torch.tensor([50])])
    assert failure(Reader(), texts(odd), collate_fn=pad).index == ODD


@pytest.mark.parametrize("size", [2, 8])
def test_the_pad_id_is_no_samples_fault(size):
    finding = failure(Reader(), texts(), collate_fn=functools.partial(pad, value=50), batch_size=size)
    assert (finding.index, finding.blame, "collate_fn pads with 50" in finding.problem) == (None, "nothing", True)


@pytest.mark.parametrize("collate", [pad, sort_and_pad])
def test_a_text_that_is_too_long(collate):
    assert failure(Reader(), texts(torch.ones(23).long()), collate_fn=collate).index == ODD
    sliced = Net(
        lambda m, ids: m.head((m.tokens(ids) + torch.zeros(20, 8)[: ids.shape[1]]).mean(1)), **Reader()._modules
    )
    finding = failure(sliced, texts(torch.ones(23).long()), collate_fn=collate)
    assert (finding.check, finding.index, "length of 23" in finding.problem) == ("step", ODD, True)


@pytest.mark.parametrize(("classes", "named"), [(8, ODD), (1, None)])
def test_joined_samples_are_named_if_their_labels_prove_the_order(classes, named):
    def join(samples):
        ids, labels = zip(*samples)
        return torch.cat(ids), torch.tensor([0, *map(len, ids)][:-1]).cumsum(0), torch.tensor(labels)

    samples = [(ids, -number % classes) for number, (ids, _) in enumerate(texts(torch.tensor([1, 77, 2])))]
    with warned():
        finding = failure(nn.EmbeddingBag(50, 8), samples, collate_fn=join)
    assert (finding.batch, finding.index) == (5, named)


def test_a_void_pixel_in_masks_too_large_to_keep():
    masks = torch.randint(4, (64, 100, 100))
    masks[ODD, 3, 4] = 255
    finding = failure(nn.Conv2d(1, 4, 1), TensorDataset(torch.rand(64, 1, 100, 100), masks), through=ahead)
    assert (finding.index, finding.field, "ignore_index=255" in finding.help[0]) == (ODD, "sample[1]", True)


@pytest.mark.parametrize(
    "loss", [lambda out, y: out.gather(1, y[:, None]).sum(), lambda out, y: (out * F.one_hot(y, 4)).sum()]
)
def test_an_index_in_a_loss_written_by_hand(loss):
    assert failure(mlp(), rows(label(11)), loss).index == ODD


def test_a_target_that_is_no_probability():
    samples = [(x, torch.full((4,), 2.0 if number == ODD else 1.0)) for number, (x, _) in enumerate(rows())]
    assert failure(nn.Sequential(mlp(), nn.Sigmoid()), samples, nn.BCELoss(), ahead).index == ODD


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("hold", [TensorDataset, lambda x, y: list(zip(x, y))])
def test_a_head_that_is_too_small_blames_no_sample(hold, shuffle):
    finding = failure(mlp(), hold(torch.randn(200, 6), torch.arange(200) % 5), shuffle=shuffle)
    assert (finding.index, "5 outputs" in finding.help[0]) == (None, True)


def test_a_hidden_folder_that_counts_as_a_class(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    for name in (".ipynb_checkpoints", *"abcd"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "one.npy", np.ones(6, "f4"))
    finding = failure(mlp(), torchvision.datasets.DatasetFolder(str(tmp_path), np.load, (".npy",)))
    assert (finding.index, "'.ipynb_checkpoints'" in finding.problem) == (None, True)


def test_float64_and_a_last_batch_of_one():
    finding = failure(mlp(), [(x.double(), y) for x, y in rows()])
    assert (finding.index, finding.layer, "batch[0] is float64" in finding.problem) == (None, "0", True)
    finding = failure(mlp(nn.BatchNorm1d(8)), rows(size=65))
    assert (finding.index, finding.batch_indices, "drop_last" in finding.help[0]) == (None, (64,), True)


def test_the_file_is_named_with_no_second_load(tmp_path, workers):
    for number, (x, y) in enumerate(rows(label(9))):
        np.savez(tmp_path / f"{number}.npz", x=x, y=y)

    def load(number):
        with open(tmp_path / "loads", "a") as loads:
            print(number, file=loads)
        with np.load(tmp_path / f"{number}.npz") as file:
            return file["x"], file["y"]

    finding = failure(mlp(), Subset(Made(64, load), range(5, 64)), num_workers=workers)
    assert (finding.index, finding.file) == (ODD - 5, str(tmp_path / f"{ODD}.npz"))
    assert (tmp_path / "loads").read_text().split().count(str(ODD)) == 1
    assert failure(mlp(), rows(label(9)), source=lambda number: f"row{number}").file == f"row{ODD}"


def test_a_streams_sample_is_named_by_its_position():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows(label(9)))

    finding = failure(mlp(), Stream(), through=ahead)
    assert (finding.index, finding.position) == (None, ODD)


def picky(model, x):
    if (x[:, 0] > 50).any():
        raise ValueError("too far out")
    return model.body(x)


def test_only_explain_runs_the_model_again_and_it_leaves_no_trace():
    model = Net(picky, body=mlp(nn.BatchNorm1d(8), nn.Dropout()))
    with pytest.raises(ValueError) as caught:
        train(model, rows(lambda x, y: (x + 99, y)))
    assert (caught.value.finding.index, caught.value.finding.batch_indices) == (None, BATCH)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert explain(caught.value).index == ODD
    assert len(caught.value.__notes__) == 1
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, random), rtol=0, atol=0)


def test_a_fault_of_the_model_blames_no_sample():
    finding = failure(nn.Sequential(nn.Linear(6, 8), nn.Linear(9, 4)), rows())
    assert (finding.check, finding.layer, finding.index, finding.batch_indices) == ("step", "1", None, tuple(range(8)))


def test_a_model_that_loops_over_its_samples():
    def run(model, images):
        for image in images:
            assert image.max() < 50, "too bright"
        return model.body(torch.stack(images))

    def as_lists(samples):
        return [x for x, _ in samples], torch.tensor([y for _, y in samples])

    with pytest.raises(AssertionError) as caught:
        train(Net(run, body=mlp()), rows(lambda x, y: (x + 99, y)), collate_fn=as_lists)
    assert caught.value.finding.index == ODD


def test_an_exception_of_backward():
    finding = failure(Net(lambda m, x: m.body(x).sigmoid().mul_(2), body=mlp()), rows())
    assert ("backward pass" in finding.problem, finding.batch_indices) == (True, tuple(range(8)))


class StopForward(RuntimeError):
    pass


@pytest.mark.parametrize(
    "error", [StopIteration(), StopForward(), torch.OutOfMemoryError("CUDA"), MemoryError()], ids=repr
)
def test_control_flow_and_lack_of_memory_are_left_alone(error):
    def run(model, x):
        raise error

    with pytest.raises(type(error)):
        train(Net(run, body=mlp()), rows())
    assert (vars(error), explain(error)) == ({}, None)


def test_explain_has_nothing_to_say_of_other_exceptions():
    guard(model := mlp())
    for x, _ in SafeDataLoader(rows(), 8):
        model(x)
        with pytest.raises(KeyError) as caught:
            {}["learning rate"]
        assert explain(caught.value) is None
    with pytest.raises(RuntimeError) as caught:
        x.view(7, 7)
    assert explain(caught.value) is None
    with pytest.raises(TypeError, match="takes an exception"):
        explain("Target 17 is out of bounds")


def test_ignore_leaves_the_exception_as_it_is():
    with pytest.raises(IndexError) as caught:
        train(mlp(), rows(label(9)), guarded={"ignore": "out-of-range"})
    assert vars(caught.value) == {}


def test_the_log_keeps_the_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    finding = failure(mlp(), rows(label(9)))
    assert Report.load(tmp_path / "log").findings == [finding]
    assert Finding("step").batch_indices == ()


def test_no_batch_of_images_is_kept_alive():
    guard(model := nn.Conv2d(3, 2, 3))
    gc.disable()
    try:
        references = []
        for images in SafeDataLoader([torch.rand(3, 32, 32)] * 40, 8, collate_fn=torch.stack, ignore="same-object"):
            (output := model(images)).sum().backward()
            references += [weakref.ref(images.untyped_storage()), weakref.ref(output)]
        del images, output
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


SCRIPT = """
import torch, torch.nn.functional as F
from safeloader import SafeDataLoader, guard
guard(model := torch.nn.Linear(6, 4))
for x, y in SafeDataLoader([(torch.rand(6), -1 if i == 45 else 0) for i in range(64)], 8):
    F.cross_entropy(model(x), y).backward()
"""


def test_an_uncaught_exception_explains_itself_in_a_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = python("train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert "IndexError: Target -1 is out of bounds.\nsafeloader: sample 45 has the value -1" in result.stderr


def test_and_in_a_notebook(tmp_path):
    pytest.importorskip("IPython")
    code = f"from IPython import InteractiveShell; InteractiveShell.instance().run_cell({SCRIPT!r})"
    result = python("-c", code, IPYTHONDIR=str(tmp_path))
    assert (result.stdout + result.stderr).count("safeloader: sample 45 has the value -1") == 1


def test_the_last_guard_to_go_takes_the_excepthook_along(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with guard(mlp()):
        assert sys.excepthook is not sys.__excepthook__
    assert sys.excepthook is sys.__excepthook__
