"""Small training runs for the tests of a failing step."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from safeloader import SafeDataLoader, explain, guard

ODD = 45

reads_the_graph = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"), reason="this torch cannot tell if that runs a hook"
)


def rows(change=None, size=64):
    """Features and a label of 4 classes. `change` makes the odd sample."""
    samples = [(torch.randn(6), number % 4) for number in range(size)]
    if change is not None:
        samples[ODD] = change(*samples[ODD])
    return samples


def texts(odd=None):
    samples = [(torch.randint(1, 50, (5 + number * 7 % 11,)), number % 4) for number in range(64)]
    if odd is not None:
        samples[ODD] = (odd, 0)
    return samples


def pad(samples, value=0):
    ids, labels = zip(*samples)
    return pad_sequence(ids, batch_first=True, padding_value=value), torch.tensor(labels)


def sort_and_pad(samples):
    samples.sort(key=lambda sample: -len(sample[0]))
    return pad(samples)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(50, 8), nn.Embedding(20, 8), nn.Linear(8, 4)

    def forward(self, ids):
        return self.head((self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))).mean(1))


def ahead(batches, by=3):
    waiting = []
    for batch in batches:
        waiting.append([field.clone() for field in batch])
        if len(waiting) > by:
            yield waiting.pop(0)
    yield from waiting


def train(model, samples, loss=None, through=iter, rate=0.01, guarded=None, **options):
    """Returns the handles. A `loss` that is no module stays unguarded."""
    loss = nn.CrossEntropyLoss() if loss is None else loss
    handles = [guard(each, **guarded or {}) for each in (model, loss) if isinstance(each, nn.Module)]
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for *inputs, target in through(SafeDataLoader(samples, **{"batch_size": 8, **options})):
        optimizer.zero_grad()
        loss(model(*inputs), target).backward()
        optimizer.step()
    return handles


def failure(*arguments, **options):
    with pytest.raises(Exception) as caught:
        train(*arguments, **options)
    finding = explain(caught.value)
    assert finding is not None, caught.value
    assert caught.value.finding is finding and caught.value.__notes__[-1] == f"safeloader: {finding}"
    return finding
