"""What the guard costs once its first calls are over, and what those first calls cost."""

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

    def __init__(self, model, optimizer, data, size, steps, guards):
        """It trains the model's weights through other modules. `guards` is 0, 1 for the model, or 2 with the loss."""
        self.model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        self.loss, self.optimizer, self.times = nn.CrossEntropyLoss(), optimizer, []
        self.handles = [guard(module) for module in (self.model, self.loss)[:guards]]
        self.batches = iter(SafeDataLoader(data, size, sampler=torch.randint(len(data), (size * steps,)).tolist()))

    def step(self):
        history.has_a_guard = bool(self.handles)  # or the plain run's loader would pay for the other's guard
        began = time.perf_counter()
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        self.loss(self.model(x), y).backward()
        self.optimizer.step()
        self.times.append(time.perf_counter() - began)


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


def main():
    torch.set_num_threads(1)
    added(mlp(4, 10), (4,), 4, 1, 2)  # the late imports
    print("| Model | Step | No guard | Guard on the model | And on the loss | First two steps |\n" + "|---" * 6 + "|")
    compare("MLP 784-256-128-10, batch 64", mlp(784, 256, 128, 10), (784,), 64, 2000)
    compare("MLP 20-64-64-10, batch 32", mlp(20, 64, 64, 10), (20,), 32, 4000)
    resnet = torchvision.models.resnet18(num_classes=10)
    compare("ResNet-18, 32 images of 32×32", resnet, (3, 32, 32), 32, 100)
    # That difference is smaller than the noise. The same modules with one channel each show the guard's own time.
    thin = torchvision.models.resnet18(num_classes=10)
    for layer in thin.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight = nn.Parameter(torch.rand(1, 3 if layer is thin.conv1 else 1, *layer.kernel_size))
        elif isinstance(layer, nn.BatchNorm2d):
            layer.__init__(1)
    thin.fc = nn.Linear(1, 10)
    compare("ResNet-18's modules with one channel each", thin, (3, 32, 32), 32, 500)


if __name__ == "__main__":
    main()
