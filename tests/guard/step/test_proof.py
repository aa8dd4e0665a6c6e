"""A row of the model's input is a sample only where that is proven: the loop may sort, permute or mix its rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from steps import ODD, Reader, failure, mlp, rows, train
from torch import nn

from examples import Made, Net, warned
from safeloader import SafeDataLoader, explain, guard
from safeloader._core import history
from safeloader._guard.step.rows import find_samples, own_rows

SWAP = [0, 1, 2, 3, 4, 6, 5, 7]  # the odd sample and its neighbour


def swap_in_place(x, y):
    x[:], y[:] = x[SWAP], y[SWAP]
    return x, y


PROVEN = {
    "permuted": lambda x, y: (x.roll(3, 0), y.roll(3, 0)),
    "permuted in place": swap_in_place,
    "rescaled": lambda x, y: (x * 2, y),
    "swapped and rescaled": lambda x, y: (x[SWAP] * 2, y[SWAP]),
}
UNPROVEN = {
    "swapped and noised": lambda x, y: (x[SWAP] * (1 + torch.randn(8, 6) / 5), y[SWAP]),
    "swapped and squashed": lambda x, y: (x[SWAP].sign(), y[SWAP]),
    "replaced, with the labels as they were": lambda x, y: (x[SWAP].sign(), y),
}


def looped(change):
    return lambda batches: (change(x, y) for x, y in batches)


def named_for_a_nan(samples, change):
    model = Net(lambda m, x: m.body(x / x.norm(dim=1, keepdim=True)), body=mlp())
    with warned() as findings:
        train(model, samples, through=looped(change), ignore="non-finite")
    (finding,) = findings
    assert finding.batch == 5
    return finding.index


def named_by_a_rerun(change):
    def run(model, x):
        if not x.any(1).all():
            raise ValueError("a blank row")
        return model.body(x)

    finding = failure(Net(run, body=mlp()), rows(lambda x, y: (x * 0, y)), through=looped(change))
    assert finding.batch == 5
    return finding.index


@pytest.mark.parametrize("name", {**PROVEN, **UNPROVEN})
def test_a_row_is_named_only_if_its_values_prove_it(name):
    change = {**PROVEN, **UNPROVEN}[name]
    expected = ODD if name in PROVEN else None
    assert named_for_a_nan(rows(lambda x, y: (x * 0, y)), change) == expected
    assert named_by_a_rerun(change) == expected


@pytest.mark.parametrize("share", [0.5, 0.95])
def test_under_mixup_the_batchs_own_record_names_the_sample(share):
    def mixup(x, y):
        return share * x + (1 - share) * x.roll(-2, 0), y

    assert named_for_a_nan(rows(lambda x, y: (x * torch.nan, y)), mixup) == ODD


def test_labels_that_the_model_is_given_prove_no_row_of_a_mixed_input():
    model = Net(lambda m, x, y: m.body(x / x.norm(dim=1, keepdim=True)), body=mlp())
    with warned() as findings:
        train(model, rows(lambda x, y: (x * 0, y)), through=looped(lambda x, y: (x[SWAP].sign(), y, y)))
    assert [(finding.batch, finding.index) for finding in findings] == [(5, None)]


def test_images_that_are_alike_in_the_few_values_that_are_kept():
    images = torch.zeros(64, 1, 40, 40)
    images[:, :, -1] = 1
    images[ODD] = 0
    model = Net(lambda m, x: m.body(x.mean((1, 2))[:, :6] / x.sum((1, 2, 3))[:, None]), body=mlp())

    def named(change):
        with warned() as findings:
            train(model, [(image, 0) for image in images], through=looped(change))
        return [finding.index for finding in findings]

    assert (named(lambda x, y: (x, y)), named(lambda x, y: (x[SWAP], y))) == ([ODD], [None])


def test_a_bad_label_is_found_on_record_however_the_loop_mixes():
    change = looped(lambda x, y: (x.sign(), y[SWAP]))
    assert failure(mlp(), rows(lambda x, y: (x, -1)), through=change).index == ODD


def test_a_mask_that_the_loop_draws_is_not_the_field_of_its_size():
    def drawn(batches):
        for number, (x, masks) in enumerate(batches):
            targets = torch.randint_like(masks, 4)
            targets[2, 0, 0] = 99 * (number == 5)
            yield x, targets

    samples = [(torch.rand(1, 70, 70), torch.randint(4, (70, 70))) for _ in range(64)]
    finding = failure(nn.Conv2d(1, 4, 1), samples, through=drawn)
    assert (finding.check, finding.index) == ("out-of-range", None)


def test_an_order_that_is_partly_known_is_used_row_by_row():
    notes = history.FetchNotes(order=[2, None, None, 0], lengths=[(1, 2, 3, 2)])
    samples = history.Samples(history.LoaderFacts(), history.EpochFacts(), [0, 1, 2, 3], 0, 0, None, notes)
    batch = history.Batch(4, False, False, [], 1, samples)
    assert (find_samples(own_rows(batch), [0, 3]), find_samples(own_rows(batch), [0, 1])) == ([2, 0], None)
    joined = [find_samples(own_rows(batch), torch.arange(8) == position) for position in (2, 3, 6, 7)]
    assert joined == [[2], None, None, [0]]


def test_two_variables_that_may_be_the_indices():
    def loss(out, y):
        lengths = torch.arange(11, 3, -1)
        return out.gather(1, y[:, None]).sum() / lengths.sum()

    finding = failure(mlp(), rows(lambda x, y: (x, 11)), loss)
    assert (finding.check, finding.index, finding.batch) == ("step", None, 5)


@pytest.mark.parametrize("odd_is_on_disk", [False, True])
def test_a_file_is_named_only_if_the_odd_field_came_from_it(odd_is_on_disk, tmp_path):
    for number in range(64):
        np.save(tmp_path / f"{number}.npy", np.full(6, 50 if number == ODD and odd_is_on_disk else number % 50))

    def load(number):
        return np.load(tmp_path / f"{number}.npy"), -1 if number == ODD else 0

    finding, path = failure(Reader(), Made(64, load)), str(tmp_path / f"{ODD}.npy")
    assert (finding.index, finding.files, finding.file) == (ODD, (path,), path if odd_is_on_disk else None)


def as_lists(samples):
    return [x for x, _ in samples], torch.tensor([y for _, y in samples])


def listed_failure(run, odd, through=iter):
    samples = [(torch.randn(6), number % 8) for number in range(64)]
    samples[odd] = samples[odd][0] + 99, odd % 8
    with pytest.raises(AssertionError) as caught:
        train(Net(run, body=nn.Linear(6, 8)), samples, F.cross_entropy, through, collate_fn=as_lists)
    assert caught.value.finding.batch == 5
    return caught.value


def check_each(model, images):
    for image in images:
        if image.max() > 50:
            raise AssertionError("too bright")
    return model.body(torch.stack(images))


def test_a_list_that_the_loop_has_reversed_and_copied():
    change = looped(lambda images, y: ([image.clone() for image in reversed(images)], y.flip(0)))
    assert listed_failure(check_each, ODD, change).finding.index == ODD


def test_the_variable_of_a_loop_that_has_ended_names_nobody():
    def run(model, images):
        first = images[0]
        for image in images:
            assert image.device == first.device
        if torch.stack(images).max() > 50:
            raise AssertionError("too bright")
        return model.body(torch.stack(images))

    error = listed_failure(run, ODD)
    assert (error.finding.index, explain(error).index) == (None, ODD)


@pytest.mark.parametrize("odd", [40, 42, 47])
@pytest.mark.parametrize("boxes", [[[9.0, 9, 9, 20]], []], ids=["no width", "no boxes"])
def test_a_detectors_failing_target(boxes, odd):
    detection = pytest.importorskip("torchvision.models.detection")
    transform = detection.transform.GeneralizedRCNNTransform(32, 32, [0.0] * 3, [1.0] * 3)
    heads = [Net(lambda *_: ([], {})) for _ in range(2)]
    transform.postprocess = lambda *_: []
    model = detection.generalized_rcnn.GeneralizedRCNN(nn.Conv2d(3, 2, 1), *heads, transform)

    def target(number):
        corners = boxes if number == odd else [[1.0, 1, 9 + number / 9, 9]]
        return {"boxes": torch.tensor(corners), "labels": torch.ones(len(corners)).long()}

    samples = [(torch.rand(3, 24, 24), target(number)) for number in range(48)]
    with guard(model), pytest.raises(AssertionError) as caught:
        for images, targets in SafeDataLoader(samples, 8, collate_fn=lambda batch: tuple(zip(*batch))):
            model(list(images), [dict(each) for each in targets])
    assert caught.value.finding.index == odd
