"""Small tasks with faults planted in known samples, and a loop to train on them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from safeloader import SafeDataLoader, guard

PLANTED = {5, 37, 70, 101}


def classes(size=128, width=12):
    """Four clusters. The planted samples have the next cluster's label."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(size) % 4
    centres = 2 * torch.randn(4, width, generator=generator)
    inputs = centres[labels] + 0.3 * torch.randn(size, width, generator=generator)
    for index in PLANTED:
        labels[index] = (labels[index] + 1) % 4
    return TensorDataset(inputs, labels)


def tagged(size=128):
    """Texts of 3 to 40 tokens, each token tagged by its id. The planted ones are short, and have other tags."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for index in range(size):
        length = 3 if index in PLANTED else int(torch.randint(3, 41, (), generator=generator))
        tokens = torch.randint(1, 20, (length,), generator=generator)
        samples.append((tokens, (tokens + (index in PLANTED)) % 5))
    return samples


def pad(samples, batch_first=True):
    tokens, tags = zip(*samples)
    padded = nn.utils.rnn.pad_sequence
    return padded(tokens, batch_first), padded(tags, batch_first, -100)


def linear(width=12, outputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(width, outputs))


def plain_step(model, x, y):
    F.cross_entropy(model(x), y).backward()


def fit(model, batches, step=plain_step, epochs=4, rate=0.05):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            step(model, *batch)
            optimizer.step()


def tracked(model, dataset, step=plain_step, epochs=4, rate=0.05, **options):
    """Train under a guard that tracks samples, and return its handle."""
    handle = guard(model, track_samples=True)
    fit(model, SafeDataLoader(dataset, **{"batch_size": 16, "shuffle": True, **options}), step, epochs, rate)
    return handle


def found(handle, **options):
    return {finding.index for finding in handle.hardest(len(PLANTED), **options)}
