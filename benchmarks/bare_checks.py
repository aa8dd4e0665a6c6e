"""What the checks alone cost with no workers: DataLoader with a collate that tests the same values, and no more."""

import math
import operator

import torch

from loader_speed import loader_for, ratio, row
from workloads import WORKLOADS, as_lists, padded

ROUNDS = 21


def checked_tokens(samples):
    sequences, labels = zip(*samples)
    least, most = torch.aminmax(torch.cat(sequences))
    assert operator.countOf(map(operator.attrgetter("dtype"), sequences), torch.int64) == len(sequences)
    assert 0 <= least.tolist() <= most.tolist() <= 29_999
    assert 0 <= min(labels) <= max(labels) <= 9
    return padded(samples)


def checked_speech(samples):
    assert all(features.dtype is torch.float32 and features.shape[-1] == 80 for features, _ in samples)
    assert all(0 <= label <= 9 for _, label in samples)
    batch = padded(samples)
    assert math.isfinite(batch[0].sum().tolist())
    return batch


def checked_scenes(samples):
    for image, target in reversed(samples):
        assert math.isfinite(image.sum().tolist() + target["boxes"].sum().tolist())
    return as_lists(samples)


if __name__ == "__main__":
    row("Workload", "Stock samples/s", "SafeDataLoader", "The bare check")
    print("|---" * 4 + "|")
    for name, collate in (("Token tensors", checked_tokens), ("Speech", checked_speech), ("Detection", checked_scenes)):
        workload = next(each for each in WORKLOADS if each.name.startswith(name))
        dataset = workload.make()
        kinds = [("stock", workload), ("safe", workload), ("stock", workload._replace(collate=collate))]
        seconds, ratios = ratio([loader_for(kind, each, dataset, 0) for kind, each in kinds], ROUNDS)
        row(workload.name, f"{len(dataset) / seconds:,.0f}", *(f"{each:.2f}×" for each in ratios))
