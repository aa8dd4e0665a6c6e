"""Clean data for each recipe in docs/recipes.md, and the dirt that the recipe says it catches."""

import torch
from torch_geometric.data import Data

EDGES = torch.tensor([[0], [1]])


def target(*box, labels=(1,)):
    return torch.rand(3, 20, 30), {"boxes": torch.tensor([box], dtype=torch.float32), "labels": torch.tensor(labels)}


def volume(image=None, label=None):
    image, label = (torch.ones(1, 4, 5, 6) if each is None else each for each in (image, label))
    return {"image": image, "label": label}


def mask(value, side=8, dtype=None):
    return torch.full((side, 8), value, dtype=dtype)


CLEAN = {
    "segmentation": lambda: (torch.rand(3, 8, 8), mask(1)),
    "detection": lambda: target(2, 3, 28, 18),
    "volumes": volume,
    "clips": lambda: torch.rand(500) - 0.5,
    "documents": lambda: {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
    "graphs": lambda: Data(torch.rand(2, 4), EDGES),
}
DIRT = {
    "segmentation": [
        *((torch.rand(3, 8, 8), each) for each in (mask(1, side=9), mask(255), mask(0.5))),
        (torch.zeros(3, 8, 8), mask(1)),
    ],
    "detection": [
        (torch.rand(3, 20, 30), {}),
        *(target(2, 3, 28, 18, labels=(1, 2)), target(2, 3, 2, 18), target(2, 3, 31, 18), target(20, 10, 5, 5)),
    ],
    "volumes": [
        volume(label=torch.ones(1, 4, 5, 7)),
        volume(label=torch.full((1, 4, 5, 6), 3.0)),
        volume(torch.full((1, 4, 5, 6), torch.nan)),
    ],
    "clips": [torch.rand(500, 2), torch.rand(500) * 32767, torch.rand(30), torch.zeros(500)],
    "documents": [
        {"input_ids": [5, 50257, 7], "labels": [5, 6, 7]},
        {"input_ids": [5, 6, 7], "labels": [6, 7]},
        {"input_ids": [5, 6, 7], "labels": [-100] * 3},
    ],
    "graphs": [Data(torch.rand(2, 5), EDGES), Data(torch.rand(2, 4), EDGES + 1)],
}


def clean_data():
    return {name: [make() for _ in range(16)] for name, make in CLEAN.items()}
