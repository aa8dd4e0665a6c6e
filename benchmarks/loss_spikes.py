"""Counts the `loss-spike` warnings of small training runs: healthy ones, and ones with one planted fault.

python benchmarks/loss_spikes.py [--seed 100]
"""

import argparse
import collections
import itertools
import math
import pydoc_data.topics
import random
import warnings

import torch
from torch import nn
from torch.utils.data import TensorDataset

from safeloader import SafeDataLoader, guard

STEPS = 300
BATCH_SIZES = (1, 4, 64)
TASKS = ("separable", "classes", "mse", "huber", "student-t", "log-normal", "masks", "text")
LOOPS = ("plain", "restarts", "scaler", "accumulation", "losses in turn", "new fold", "new weight")
FAULTS = {
    "mse": ("target x 1000", "target -9999", "raw input", "raw batch"),
    "huber": ("target x 1000", "target -9999", "raw input", "raw batch"),
    "classes": ("input -9999", "raw batch"),
    "text": ("random tokens",),
}
TEXT = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore")))


class Bigrams(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


def mlp(outputs):
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, outputs))


def make_task(task, size):
    """Return the inputs, the targets, a model and the class of the loss."""
    if task in ("separable", "classes"):
        centres = torch.randn(5, 10) * (2 if task == "separable" else 0.6)
        labels = torch.randint(5, (size,))
        inputs = centres[labels] + torch.randn(size, 10)
        labels[-1] = (labels[-1] + 1) % 5  # The model is sure to get this one wrong.
        return inputs, labels, mlp(5), nn.CrossEntropyLoss
    if task == "masks":
        masks = (nn.functional.avg_pool2d(torch.randn(size, 1, 8, 8), 3, 1, 1) > torch.rand(size, 1, 1, 1)).float()
        return masks + 0.3 * torch.randn_like(masks), masks, nn.Conv2d(1, 1, 3, padding=1), nn.BCEWithLogitsLoss
    if task == "text":
        tokens = TEXT[torch.randint(len(TEXT) - 25, (size, 1)) + torch.arange(25)]
        is_padding = torch.arange(24) >= torch.randint(2, 25, (size, 1))
        model = Bigrams(128, 128)
        nn.init.zeros_(model.weight)
        return tokens[:, :-1].clone(), tokens[:, 1:].masked_fill(is_padding, -100), model, nn.CrossEntropyLoss

    inputs = torch.randn(size, 10)
    targets = inputs @ torch.randn(10, 1) / 3 + inputs[:, :1].sin() + 0.1 * torch.randn(size, 1)
    if task == "student-t":
        targets += 0.5 * torch.distributions.StudentT(3.0).sample((size, 1))
    if task == "log-normal":
        targets = (targets / targets.std() + 0.3 * torch.randn(size, 1)).exp()
    return inputs, targets, mlp(1), nn.HuberLoss if task == "huber" else nn.MSELoss


def plant(fault, inputs, targets, rows):
    """Spoil the first of these rows, or all of them."""
    if fault == "target x 1000":
        targets[rows[0]] *= 1000
    elif fault == "target -9999":
        targets[rows[0]] = -9999
    elif fault == "input -9999":
        inputs[rows[0], 0] = -9999
    elif fault == "raw input":
        inputs[rows[0]] = inputs[rows[0]] * 60 + 120
    elif fault == "raw batch":
        inputs[rows] = inputs[rows] * 60 + 120
    else:
        inputs[rows] = torch.randint_like(inputs[rows], 128)
        targets[rows] = torch.randint_like(targets[rows], 128)


def weight_of(loop, step, number, batches):
    """Return the factor that the loop puts on the loss. `number` is that of the batch in its epoch."""
    if loop == "scaler":
        return 2.0 ** (16 + step // 40 - 2 * (step // 110))
    if loop == "accumulation":
        return 1 / min(16, batches - number // 16 * 16)
    if loop == "losses in turn" and step % 5 == 4:
        return 50
    if loop == "new weight" and step >= 170:
        return 30
    return 1


def train(seed, task, batch_size, loop, guards_loss, fault=None):
    """Return the run's spikes, and the indices of the batch that holds the fault."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    batches = STEPS if fault else choose.choice([12, 48, 144])
    inputs, targets, model, loss_class = make_task(task, batches * batch_size + 1)
    rows = []
    if fault:
        start = choose.randrange(60, 250) * batch_size
        rows = list(range(start, start + batch_size))
        plant(fault, inputs, targets, rows)

    loss = loss_class(reduction=choose.choice(["mean", "mean", "sum"]))
    rate = choose.choice([3e-3, 1e-2, 3e-2])
    if task == "text":
        rate *= 10
    optimizer = torch.optim.Adam(model.parameters(), rate)
    loader = SafeDataLoader(TensorDataset(inputs, targets), batch_size, shuffle=not fault)
    epochs = itertools.chain.from_iterable(map(enumerate, itertools.repeat(loader)))
    first_weights = {name: values.clone() for name, values in model.state_dict().items()}

    with guard(model, track_samples=True) as handle, guard(loss, mode="strict" if guards_loss else "off"):
        for step, (number, (x, y)) in zip(range(STEPS), epochs):
            if loop == "new fold" and step == 170:
                model.load_state_dict(first_weights)
            if loop == "restarts":
                cosine = (1 + math.cos(math.pi * (step % 100) / 100)) / 2
                optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 50) * cosine
            (loss(model(x), y) * weight_of(loop, step, number, len(loader))).backward()
            if loop != "accumulation" or number % 16 == 15 or number == len(loader) - 1:
                optimizer.step()
                optimizer.zero_grad()
    return [finding for finding in handle.findings if finding.check == "loss-spike"], rows


def count_false_alarms(seeds, guards_loss):
    runs = list(itertools.product(TASKS, BATCH_SIZES, LOOPS))
    alarms = 0
    for run in runs:
        spikes, _ = train(next(seeds), *run, guards_loss)
        if spikes:
            alarms += 1
            print("  false alarm:", *run, spikes[0].problem)
    print(f"  {alarms} of {len(runs)} healthy runs warn")


def count_faults(seeds, guards_loss):
    for task, faults in FAULTS.items():
        for fault in faults:
            counts = collections.Counter(found=0, named=0, wrong=0)
            runs = list(itertools.product((1, 4, 16, 64), ("plain", "scaler")))
            for batch_size, loop in runs:
                spikes, rows = train(next(seeds), task, batch_size, loop, guards_loss, fault)
                spoiled = rows if fault in ("raw batch", "random tokens") else rows[:1]
                for spike in spikes:
                    is_right = list(spike.batch_indices) == rows and spike.index in (None, *spoiled)
                    counts["found"] += is_right
                    counts["named"] += is_right and spike.index is not None
                    counts["wrong"] += not is_right
            print(f"  {task}, {fault}: of {len(runs)} runs, {dict(counts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    seeds = itertools.count(parser.parse_args().seed * 1000)
    warnings.simplefilter("ignore")
    for guards_loss in (True, False):
        print("The loss is guarded" if guards_loss else "Only the model is guarded")
        count_false_alarms(seeds, guards_loss)
        count_faults(seeds, guards_loss)


if __name__ == "__main__":
    main()
