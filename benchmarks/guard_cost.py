"""What the guard costs once its first calls are over, and what those first calls cost."""

import copy
import statistics
import time
import timeit

import torch
import torchvision
from torch import nn

from safeloader import SafeDataLoader, guard


def added_seconds(plain, guarded, batch, number, rounds):
    """The median time of a plain call, and the median of what the guard adds, from alternating runs."""
    pairs = [
        [timeit.timeit(lambda m=m: m(batch), number=number) / number for m in (plain, guarded)] for _ in range(rounds)
    ]
    return statistics.median(one for one, _ in pairs), statistics.median(other - one for one, other in pairs)


def first_calls(model, batch):
    began = time.perf_counter()
    model(batch), model(batch)
    return time.perf_counter() - began


def main():
    batch = next(iter(SafeDataLoader(torch.rand(8, 3, 224, 224), 8)))
    plain = torchvision.models.resnet50()
    guarded = copy.deepcopy(plain)
    first_calls(plain, batch)
    began = time.perf_counter()
    guard(guarded)
    guarding = time.perf_counter() - began
    extra = guarding + first_calls(guarded, batch) - first_calls(plain, batch)
    print(f"ResNet-50, guard() and the first two calls: {extra:+.2f} s")
    whole, added = added_seconds(plain, guarded, batch, 1, 21)
    print(f"ResNet-50, forward pass on 8 images of 224×224: {added / whole:+.2%} of {whole * 1000:.0f} ms")

    guard(root := nn.Identity())
    print(f"At the root: +{added_seconds(nn.Identity(), root, batch, 20_000, 15)[1] * 1e6:.1f} µs a call")
    guard(chain := nn.Sequential(*(nn.Identity() for _ in range(100))))
    each = added_seconds(copy.deepcopy(chain), chain, batch, 500, 15)[1] / 100
    print(f"Each submodule: +{each * 1e6:.2f} µs a call")


if __name__ == "__main__":
    main()
