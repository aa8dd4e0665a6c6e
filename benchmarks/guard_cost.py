"""What the guard costs once its first calls are over, what those first calls cost, and what `track_samples` adds."""

import argparse
import copy
import itertools
import statistics
import time

import torch
import torchvision
from torch import nn
from torch.utils.data import TensorDataset

from safeloader import SafeDataLoader, guard
from safeloader._core import history

WARM_UP = 20


def mlp(*widths):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Training:
    """Whole steps: the loader, which keeps more once there is a guard, the model, a loss module and the optimizer."""

    def __init__(self, model, optimizer, data, size, steps, guards, track_samples=False):
        """It trains the model's weights through other modules. `guards` is 0, 1 for the model, or 2 with the loss."""
        self.model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        self.loss, self.optimizer, self.times = nn.CrossEntropyLoss(), optimizer, []
        self.track_samples = track_samples
        self.handles = [guard(module, track_samples=track_samples) for module in (self.model, self.loss)[:guards]]
        self.batches = iter(SafeDataLoader(data, size, sampler=torch.randint(len(data), (size * steps,)).tolist()))

    def step(self):
        history.has_a_guard = bool(self.handles)  # or the plain run's loader would pay for the other's guard
        history.tracks_samples = self.track_samples
        began = time.process_time()
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        self.loss(self.model(x), y).backward()
        self.optimizer.step()
        self.times.append(time.process_time() - began)


def added(model, shape, size, steps, guards):
    """The plain step, what the guard adds to it, and what it adds to the first two together.

    A plain and a guarded run take turns on the same weights: where a copy lies in memory matters as much as the guard.
    """
    data = TensorDataset(torch.rand(256, *shape), torch.randint(10, (256,)))
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    plain, guarded = [Training(model, optimizer, data, size, WARM_UP + steps, number) for number in (0, guards)]
    for _ in range(WARM_UP + steps):
        plain.step()
        guarded.step()
    for handle in guarded.handles:
        assert not handle.findings
        handle.remove()
    more = [other - one for one, other in zip(plain.times, guarded.times)]
    return statistics.median(plain.times[WARM_UP:]), statistics.median(more[WARM_UP:]), sum(more[:2])


def compare(name, *task):
    results = [added(*task, guards) for guards in range(3)]
    cells = [f"{steady * 1000:.2f} ms, {steady / whole:.1%}" for whole, steady, _ in results]
    print(f"| {name} | {results[0][0] * 1000:.2f} ms | {' | '.join(cells)} | {results[2][2]:.2f} s |", flush=True)


def added_by_tracking(model, shape, size, steps):
    """Return the plain step, and what a guard adds to it without and with tracking. The three runs take turns."""
    data = TensorDataset(torch.rand(256, *shape), torch.randint(10, (256,)))
    optimizer = torch.optim.Adam(model.parameters())
    plain = Training(model, optimizer, data, size, WARM_UP + steps, guards=0)
    guarded = Training(model, optimizer, data, size, WARM_UP + steps, guards=1)
    tracked = Training(model, optimizer, data, size, WARM_UP + steps, guards=1, track_samples=True)
    for _ in range(WARM_UP + steps):
        for run in (plain, guarded, tracked):
            run.step()
    assert len(tracked.handles[0].hardest(5)) == 5
    for handle in (*guarded.handles, *tracked.handles):
        handle.remove()
    return statistics.median(plain.times[WARM_UP:]), median_gap(plain, guarded), median_gap(guarded, tracked)


def median_gap(one, other):
    return statistics.median(second - first for first, second in zip(one.times[WARM_UP:], other.times[WARM_UP:]))


def compare_tracking(name, *task):
    whole, *parts = added_by_tracking(*task)
    cells = [f"{part * 1000:.2f} ms, {part / whole:.1%}" for part in parts]
    print(f"| {name} | {whole * 1000:.2f} ms | {' | '.join(cells)} |", flush=True)


def thin_resnet():
    """Return ResNet-18's modules with one channel each. They show the guard's own time, which the full model hides."""
    thin = torchvision.models.resnet18(num_classes=10)
    for layer in thin.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight = nn.Parameter(torch.rand(1, 3 if layer is thin.conv1 else 1, *layer.kernel_size))
        elif isinstance(layer, nn.BatchNorm2d):
            layer.__init__(1)
    thin.fc = nn.Linear(1, 10)
    return thin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-tracking", action="store_true", help="print only the table for track_samples")
    options = parser.parse_args()

    torch.set_num_threads(1)
    added(mlp(4, 10), (4,), 4, 1, 2)  # the late imports
    tasks = [
        ("MLP 784-256-128-10, batch 64", mlp(784, 256, 128, 10), (784,), 64, 2000),
        ("MLP 20-64-64-10, batch 32", mlp(20, 64, 64, 10), (20,), 32, 4000),
        ("ResNet-18, 32 images of 32×32", torchvision.models.resnet18(num_classes=10), (3, 32, 32), 32, 100),
        ("ResNet-18's modules with one channel each", thin_resnet(), (3, 32, 32), 32, 500),
    ]
    if not options.only_tracking:
        print("| Model | Step | No guard | Guard on the model | And on the loss | First two steps |")
        print("|---" * 6 + "|")
        for task in tasks:
            compare(*task)
        print()
    print("| Model | Step | The guard adds | Tracking adds to that |")
    print("|---" * 4 + "|")
    for *task, steps in tasks:
        compare_tracking(*task, steps // 3)


if __name__ == "__main__":
    main()
