"""Data that the checks must go through sample by sample, or number by number. It costs nothing to load."""

import math

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset

from loader_speed import measure, row
from workloads import Rows, Workload, as_lists, lengths


def series():
    return Rows([torch.rand(n, 8) for n in lengths(1000, 20, 200)], 4000)


def nan_padded(samples):
    return pad_sequence([x for x, _ in samples], True, math.nan)


def with_a_mask(samples):
    mask = pad_sequence([torch.zeros(len(x)) for x, _ in samples], True, -math.inf)
    return pad_sequence([x for x, _ in samples], True), mask


def optional_keys():
    return [{"x": torch.rand(16), **({"y": number % 2} if number % 5 else {})} for number in range(8000)]


def labelled_where_known(samples):
    return torch.stack([each["x"] for each in samples]), torch.tensor([each.get("y", -100) for each in samples])


def annotations():
    def objects(number):
        return [{"bbox": torch.rand(4).tolist(), "category_id": 3, "segmentation": [[0.5] * 40]} for _ in range(number)]

    return [(torch.rand(3, 32, 32), objects(number)) for number in lengths(1000, 1, 14)]


def many_parts():
    return ConcatDataset([Rows(torch.rand(8, 16), 8) for _ in range(1000)])


CASES = [
    Workload("Series that the collate pads with NaN", 32, series, None, nan_padded),
    Workload("Series with an additive mask of -inf", 32, series, None, with_a_mask),
    Workload("Dicts in which a key is optional", 32, optional_keys, None, labelled_where_known),
    Workload("Series of many lengths, one in a batch", 1, series, None),
    Workload("Lists of COCO annotations, passed on as they are", 8, annotations, None, as_lists),
    Workload("A shuffled ConcatDataset of 1,000 parts", 32, many_parts, None),
]

if __name__ == "__main__":
    row("Workload", "Batch", "Stock samples/s", "No workers", "Stock samples/s", "2 workers")
    print("|---" * 6 + "|")
    for case in CASES:
        row(case.name, case.batch_size, *measure(case, 5)[1][:-1])
