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

    def __init__(self, model, data, size, steps, guarded):
        self.model, self.loss, self.guarded, self.times = copy.deepcopy(model), nn.CrossEntropyLoss(), guarded, []
        self.handles = [guard(self.model), guard(self.loss)] if guarded else []
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.batches = iter(SafeDataLoader(data, size, sampler=torch.randint(len(data), (size * steps,)).tolist()))

    def step(self):
        history.is_read = self.guarded  # or the plain run's loader would pay for the other's guard
        began = time.perf_counter()
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        self.loss(self.model(x), y).backward()
        self.optimizer.step()
        self.times.append(time.perf_counter() - began)


def compare(name, model, shape, size, steps):
    """A plain and a guarded run take their steps in turn, and each goes first half the time."""
    data = TensorDataset(torch.rand(256, *shape), torch.randint(10, (256,)))
    plain, guarded = runs = [Training(model, data, size, WARM_UP + steps, guarded) for guarded in (False, True)]
    for number in range(WARM_UP + steps):
        for run in runs[:: (-1) ** number]:
            run.step()
    for handle in guarded.handles:
        assert not handle.findings
        handle.remove()
    added = [other - one for one, other in zip(plain.times, guarded.times)]
    whole, steady = statistics.median(plain.times[WARM_UP:]), statistics.median(added[WARM_UP:])
    print(f"{name}: {steady * 1e6:+,.0f} µs on {whole * 1000:,.2f} ms, {steady / whole:+.1%}", end="; ")
    print(f"the first two steps {sum(added[:2]):+.2f} s")


def main():
    torch.set_num_threads(1)
    Training(mlp(4, 10), TensorDataset(torch.rand(8, 4), torch.arange(8)), 4, 1, True).step()  # the late imports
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
