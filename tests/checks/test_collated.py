"""What a custom collate returns."""

import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples import Made, warnings_of
from safeloader import scan


def normalised(x):
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)


WINDOWS = Made(16, lambda i: (torch.ones(6) if i == 5 else torch.arange(6.0) + i, 100 - i))


def by_label(samples):
    return sorted(samples, key=lambda sample: sample[1])


def stacked(samples):
    return normalised(torch.stack([x for x, _ in samples]))


class Batch:
    def __init__(self, samples):
        self.x = stacked(samples)


@pytest.mark.parametrize(
    ("collate", "index"),
    [
        (stacked, 5),
        (Batch, 5),
        (lambda samples: {"x": stacked(samples).T}, 5),
        (lambda samples: [normalised(x) for x, _ in samples], 5),
        (lambda samples: torch.stack([x.std().log() + x for x, _ in samples]), 5),
        (lambda samples: (stacked(by_label(samples)), [y for _, y in by_label(samples)]), 5),
        (lambda samples: stacked(by_label(samples)), None),
        (lambda samples: stacked(samples[::-1]), None),
        (lambda samples: stacked(samples) - stacked(samples).mean(0), None),
    ],
)
def test_a_nan_that_the_collate_makes_is_traced_or_left_unnamed(collate, index):
    calls = []
    counting = lambda samples: calls.append(1) or collate(samples)  # noqa: E731
    (finding,) = warnings_of(WINDOWS, collate_fn=counting)
    assert (finding.check, finding.index, len(calls)) == ("non-finite", index, 4)
    assert index or finding.details == ("the batch holds samples [4, 5, 6, 7]",)
    assert [each.index for each in scan(DataLoader(WINDOWS, 4, collate_fn=collate), progress=False).findings] == [index]


SERIES = Made(16, lambda i: torch.rand(2 + i % 5, 3))


def additive_mask(samples):
    return pad_sequence([torch.zeros(len(x)) for x in samples], True, -math.inf)


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: pad_sequence(samples, True, math.nan),
        lambda samples: pad_sequence(samples, False, math.nan),
        lambda samples: pad_sequence(samples, True, -math.inf),
        lambda samples: torch.stack([torch.cat([x, torch.full((9 - len(x), 3), math.nan)]) for x in samples]),
        lambda samples: torch.stack([torch.cat([x, torch.full((9 - len(x), 3), math.nan)]) for x in samples], 1),
        lambda samples: pad_sequence(samples, True, math.nan).flatten(0, 1),
        additive_mask,
        lambda samples: torch.nn.Transformer.generate_square_subsequent_mask(len(samples)),
        lambda samples: {"attention_bias": torch.rand(4, 6, 6).masked_fill(torch.rand(4, 6, 6) < 0.5, -math.inf)},
    ],
)
def test_padding_and_masks_are_not_faults(collate):
    assert warnings_of(SERIES, collate_fn=collate) == []


def test_nan_in_place_of_a_missing_label_is_no_fault():
    rows = [{"y": None if i == 5 else float(i)} for i in range(16)]
    assert (
        warnings_of(
            rows,
            collate_fn=lambda rows: torch.tensor([row["y"] or 0 if row["y"] is not None else math.nan for row in rows]),
        )
        == []
    )


def test_a_nan_is_found_beside_padding():
    series = Made(16, lambda i: torch.rand(2 + i % 5, 3) * (i != 5))
    (finding,) = warnings_of(
        series, collate_fn=lambda samples: pad_sequence(list(map(normalised, samples)), True, math.nan)
    )
    assert finding.index == 5


@pytest.mark.parametrize("features", [3, 4])  # 4 is also the batch size
@pytest.mark.parametrize("flat", [4, 5, 7])
def test_nan_at_either_end_of_joined_samples_is_not_taken_for_padding(flat, features):
    points = Made(16, lambda i: torch.rand(2 + i % 5, features) * (i != flat))
    (finding,) = warnings_of(points, collate_fn=lambda samples: normalised(torch.cat(samples)))
    assert (finding.check, finding.details) == ("non-finite", ("the batch holds samples [4, 5, 6, 7]",))


def test_a_silent_clip_that_is_normalised_and_then_padded_with_zeros():
    clips = Made(16, lambda i: {"wave": torch.rand(5 + i % 4) * (i != 5), "note": None})
    (finding,) = warnings_of(
        clips, collate_fn=lambda rows: pad_sequence([normalised(row["wave"]) for row in rows], True)
    )
    assert finding.index == 5


def test_an_order_that_a_base_class_changes_names_no_sample():
    class Sorting:
        def __call__(self, samples):
            return by_label(samples)

    class Normalising(Sorting):
        def __call__(self, samples):
            return stacked(super().__call__(samples))

    assert [finding.index for finding in warnings_of(WINDOWS, collate_fn=Normalising())] == [None]


def padded(texts, batch_first=True):
    return pad_sequence([torch.arange(1.0, len(text) + 1) for text in texts], batch_first, math.nan)


@pytest.mark.parametrize(
    "collate",
    [
        padded,
        lambda texts: padded(texts, batch_first=False),
        lambda texts: torch.cat([padded(texts), padded(texts)], 1),
        lambda texts: padded([*texts, *texts]),
    ],
)
def test_nan_padding_of_texts_is_no_fault(collate):
    assert warnings_of(["x" * (1 + i % 4) for i in range(16)], collate_fn=collate) == []


def per_channel(images):
    batch = torch.stack(images)
    return batch / batch.std((2, 3), keepdim=True) * batch.std((2, 3), keepdim=True)


@pytest.mark.parametrize("channel", [0, 1, 2])
def test_a_dead_channel_is_not_taken_for_padding(channel):
    images = Made(
        16, lambda i: torch.rand(3, 6, 6) * torch.tensor([i != 5 or c != channel for c in range(3)])[:, None, None]
    )
    assert [finding.index for finding in warnings_of(images, collate_fn=per_channel)] == [5]


@pytest.mark.parametrize("key", ["image", "padded_image"])
def test_the_log_of_a_square_image_is_not_taken_for_a_mask(key):
    images = Made(
        16, lambda i: (torch.rand(6, 6) + 1).index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(i != 5.0) * 1.0)
    )
    (finding,) = warnings_of(images, collate_fn=lambda samples: {key: torch.stack(samples).log()})
    assert finding.index == 5


@pytest.mark.parametrize("hold", [lambda x: [x], lambda x: {"x": x}])
def test_a_nan_in_a_container_of_a_batch_class(hold):
    class Held:
        def __init__(self, samples):
            self.inputs = hold(stacked(samples))

    assert [finding.index for finding in warnings_of(WINDOWS, collate_fn=Held)] == [5]


@pytest.mark.parametrize("sides", [(0, 1), (1, 0)])
def test_padding_by_one_to_a_fixed_length_is_no_fault(sides):
    def collate(samples):
        return torch.stack([torch.nn.functional.pad(x, sides, value=math.nan) for x in samples])

    assert warnings_of(Made(9, lambda i: torch.rand(7) + 1), collate_fn=collate) == []


def test_a_batch_of_one_has_no_deviation_and_its_sample_is_not_to_blame():
    def collate(samples):
        return normalised(torch.stack(samples).T).T

    rows = Made(9, lambda i: torch.rand(3))
    (finding,) = warnings_of(rows, collate_fn=collate)
    (scanned,) = scan(DataLoader(rows, 4, collate_fn=collate), progress=False).findings
    assert (finding.blame, scanned.blame) == ("nothing", "nothing")
    assert "drop_last=True" in finding.help[0]


def last_first(samples):
    return stacked([samples.pop() for _ in range(len(samples))])


def odd_first(samples):
    chosen = [each for each in samples if each[1] % 2] + [each for each in samples if not each[1] % 2]
    return stacked(chosen), torch.tensor([y for _, y in chosen])


@pytest.mark.parametrize("collate", [last_first, odd_first])
def test_rows_that_move_without_a_sort_name_no_other_sample(collate):
    windows = Made(16, lambda i: (WINDOWS[i][0], i % 2))
    assert [finding.index for finding in warnings_of(windows, collate_fn=collate)] == [None]
