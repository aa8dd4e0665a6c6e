"""Clean data for each recipe in docs/recipes.md, and the dirt that the recipe says it catches."""

import functools

import torch
from torch_geometric.data import Data
from torchvision.transforms.functional import resize

EDGES = torch.tensor([[0], [1]])


def target(*box, labels=(1,)):
    return torch.rand(3, 20, 30), {"boxes": torch.tensor([box], dtype=torch.float32), "labels": torch.tensor(labels)}


def volume(image=None, label=None):
    image, label = (torch.ones(1, 4, 5, 6) if each is None else each for each in (image, label))
    return {"image": image, "label": label}


def mask(value, side=8, dtype=None):
    return torch.full((side, 8), value, dtype=dtype)


def regions(side=32):
    return torch.tensor([[0, 15, 3], [20, 7, 0], [1, 12, 19]]).repeat_interleave(side, 0).repeat_interleave(side, 1)


def scene(classes, scale=1):
    return torch.rand(3, *classes.shape[-2:]) * scale, classes


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", *"abcdefg"]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def document(*ids, labels=None):
    return {"input_ids": list(ids), "labels": labels or list(ids)}


CLEAN = {
    "segmentation": lambda: (torch.rand(3, 8, 8), mask(1)),
    "detection": lambda: target(2, 3, 28, 18),
    "volumes": volume,
    "clips": lambda: torch.rand(500) - 0.5,
    "documents": lambda: document(1, 5, 6, 2),
    "customers": lambda: (torch.rand(3), 1),
    "graphs": lambda: Data(torch.rand(2, 4), EDGES),
}
DIRT = {
    "segmentation": [(torch.rand(3, 8, 8), each) for each in (mask(1, side=9), mask(21))],
    "detection": [
        (torch.rand(3, 20, 30), {}),
        *(target(2, 3, 28, 18, labels=(1, 2)), target(2, 3, 2, 18), target(2, 3, 36, 18), target(20, 10, 5, 5)),
    ],
    "volumes": [
        volume(label=torch.ones(1, 4, 5, 7)),
        volume(label=torch.full((1, 4, 5, 6), 3.0)),
        volume(torch.full((1, 4, 5, 6), torch.nan)),
    ],
    "clips": [torch.rand(500, 2), torch.rand(500) * 32767, torch.rand(30)],
    "documents": [
        document(1, 10, 6, 2),
        document(1, 5, 6, 2, labels=[5, 6, 2]),
        document(1, 5, 6, 2, labels=[-100] * 4),
    ],
    "customers": [(torch.rand(4), 1), (torch.tensor([1, torch.nan, 1]), 1)],
    "graphs": [Data(torch.rand(2, 5), EDGES), Data(torch.rand(2, 4), EDGES + 1)],
}
# What every sample is replaced with, and words of the warning.
FAULTY_PIPELINES = [
    ("segmentation", lambda: scene(resize(regions()[None], [40, 40])), "nearest"),
    ("segmentation", lambda: scene(regions() / 255), "class numbers divided by 255"),
    ("segmentation", lambda: scene(regions(), scale=1 / 255), "255 twice"),
    ("detection", lambda: target(0.1, 0.2, 0.8, 0.9), "fractions"),
    ("documents", lambda: document(1, 1, 6, 2), "bos"),
    ("clips", lambda: torch.zeros(500), "silent"),
    ("clips", lambda: (torch.arange(500.0) / 9).sin().mul(2).clamp(-1, 1), "clipped"),
]


def clean_data():
    data = {name: [make() for _ in range(16)] for name, make in CLEAN.items()}
    return {**data, "tokenizer": tokenizer()}
