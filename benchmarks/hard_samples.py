"""How many planted faults are among the samples that `hardest` returns, and among as many that cleanlab returns.

Each task plants faults in about one sample in twenty. Both methods get the same data, model and training, and each
names as many samples as there are faults. The text task reads the files of Debian's `fortunes` package.
"""

import argparse
import collections
import dataclasses
import pathlib
import re
import statistics
import time
from collections.abc import Callable

import cleanlab.rank
import cleanlab.regression.rank
import cleanlab.segmentation.rank
import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import KFold
from torch import nn
from torch.utils.data import TensorDataset

from safeloader import SafeDataLoader, guard

EPOCHS = 8
BATCH_SIZE = 32
LEARNING_RATE = 3e-3
FOLDS = 5
DIGIT_FAULTS = 90

TOPICS = ("computers", "law", "politics", "science", "startrek")
VOCABULARY = 5000
WORDS_IN_A_TEXT = 64


@dataclasses.dataclass
class Task:
    """Data with planted faults, how to train on it, and how cleanlab scores it. A low quality is a likely fault."""

    inputs: torch.Tensor
    targets: torch.Tensor
    faults: torch.Tensor
    make_model: Callable[[], nn.Module]
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    quality: Callable[[torch.Tensor, torch.Tensor], np.ndarray]


def class_quality(labels, logits):
    return cleanlab.rank.get_label_quality_scores(labels.numpy(), logits.softmax(1).numpy())


def mask_quality(masks, logits):
    probabilities = logits.softmax(1).numpy()
    of_images, _ = cleanlab.segmentation.rank.get_label_quality_scores(masks.numpy(), probabilities, verbose=False)
    return of_images


def number_quality(targets, predictions):
    return cleanlab.regression.rank.get_label_quality_scores(targets[:, 0].numpy(), predictions[:, 0].numpy())


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs))


def with_other_classes(labels, faults, classes):
    """Return the labels, with another class drawn at random for each of `faults`."""
    changed = labels.clone()
    changed[faults] = (labels[faults] + torch.randint(1, classes, faults.shape)) % classes
    return changed


def wrong_labels():
    digits = load_digits()
    pixels = torch.tensor(digits.data / 16, dtype=torch.float32)
    faults = torch.randperm(len(pixels))[:DIGIT_FAULTS]
    labels = with_other_classes(torch.tensor(digits.target), faults, 10)
    return Task(pixels, labels, faults, lambda: mlp(64, 10), nn.functional.cross_entropy, class_quality)


def swapped_masks():
    """A digit's mask is its ink. Each faulty sample has the mask of the next one."""
    images = torch.tensor(load_digits().images / 16, dtype=torch.float32)
    masks = (images > 0.5).long()
    faults = torch.randperm(len(images))[:DIGIT_FAULTS]
    masks[faults] = masks[faults.roll(1)]

    def make_model():
        return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1))

    return Task(images[:, None], masks, faults, make_model, nn.functional.cross_entropy, mask_quality)


def read_fortunes(folder):
    """Return the words of each text, and the number of the file that it is in."""
    texts = []
    topics = []
    for number, topic in enumerate(TOPICS):
        for text in (folder / topic).read_text("utf-8").split("\n%\n"):
            words = re.findall(r"[a-z]+", text.lower())
            if words:
                texts.append(words[:WORDS_IN_A_TEXT])
                topics.append(number)
    return texts, torch.tensor(topics)


def wrong_topics(folder):
    texts, topics = read_fortunes(folder)
    counts = collections.Counter(word for text in texts for word in text)
    ids = {word: number for number, (word, _) in enumerate(counts.most_common(VOCABULARY), 2)}
    tokens = torch.zeros(len(texts), WORDS_IN_A_TEXT, dtype=torch.int64)  # 0 is padding, and 1 is a rare word.
    for row, text in zip(tokens, texts):
        row[: len(text)] = torch.tensor([ids.get(word, 1) for word in text])
    faults = torch.randperm(len(texts))[: len(texts) // 20]
    labels = with_other_classes(topics, faults, len(TOPICS))

    def make_model():
        return nn.Sequential(nn.EmbeddingBag(VOCABULARY + 2, 64, padding_idx=0), nn.Linear(64, len(TOPICS)))

    return Task(tokens, labels, faults, make_model, nn.functional.cross_entropy, class_quality)


def doubled_targets():
    features, targets = (torch.tensor(each, dtype=torch.float32) for each in load_diabetes(return_X_y=True))
    faults = torch.randperm(len(targets))[: len(targets) // 20]
    targets[faults] *= 2
    features = (features - features.mean(0)) / features.std(0)
    targets = (targets - targets.mean()) / targets.std()
    return Task(features, targets[:, None], faults, lambda: mlp(10, 1), nn.functional.mse_loss, number_quality)


def train(model, task, rows=slice(None)):
    loader = SafeDataLoader(TensorDataset(task.inputs[rows], task.targets[rows]), BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(EPOCHS):
        for inputs, targets in loader:
            optimizer.zero_grad()
            task.loss(model(inputs), targets).backward()
            optimizer.step()


def train_only(task):
    train(task.make_model(), task)


def by_tracking(task):
    model = task.make_model()
    with guard(model, track_samples=True) as handle:
        train(model, task)
        return [finding.index for finding in handle.hardest(len(task.faults))]


def by_cleanlab(task):
    """cleanlab needs a prediction for each sample from a model that has not seen it, so each fold has its own."""
    rows = []
    outputs = []
    for seen, held_out in KFold(FOLDS, shuffle=True, random_state=0).split(task.inputs):
        model = task.make_model()
        train(model, task, seen)
        with torch.no_grad():
            outputs.append(model(task.inputs[held_out]))
        rows.append(held_out)
    in_order = torch.cat(outputs)[np.concatenate(rows).argsort()]
    return task.quality(task.targets, in_order).argsort()[: len(task.faults)].tolist()


def timed(method, task, seed):
    """Return what the method returns, and the processor time that it takes."""
    torch.manual_seed(seed)
    began = time.process_time()
    result = method(task)
    return result, time.process_time() - began


def compare(name, make_task, seeds):
    found = collections.defaultdict(list)
    seconds = collections.defaultdict(list)
    for seed in range(seeds):
        torch.manual_seed(seed)
        task = make_task()
        for method in (train_only, by_tracking, by_cleanlab):
            named, took = timed(method, task, seed + 1000)  # The order of training must not follow the faults.
            seconds[method].append(took)
            if named is not None:
                found[method].append(len(set(named) & set(task.faults.tolist())))

    cells = [name, f"{len(task.faults)} of {len(task.inputs):,}"]
    for counts in found.values():
        cells.append(f"{statistics.mean(counts):.1f} ({min(counts)} to {max(counts)})")
    for times in seconds.values():
        cells.append(f"{statistics.median(times):.2f} s")
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--fortunes", type=pathlib.Path, default="/usr/share/games/fortunes", metavar="FOLDER")
    options = parser.parse_args()

    torch.set_num_threads(1)
    by_tracking(doubled_targets())  # the late imports
    print("| Task | Faults | Found by `hardest` | By cleanlab | Training | With tracking | cleanlab's trainings |")
    print("|---" * 7 + "|")
    compare("Digits, wrong labels", wrong_labels, options.seeds)
    compare("Digits, swapped masks", swapped_masks, options.seeds)
    compare("Diabetes, doubled targets", doubled_targets, options.seeds)
    if not options.fortunes.is_dir():
        raise SystemExit(f"The text task needs {options.fortunes}: run `apt install fortunes`, or pass --fortunes.")
    compare("Fortunes, wrong topics", lambda: wrong_topics(options.fortunes), options.seeds)


if __name__ == "__main__":
    main()
