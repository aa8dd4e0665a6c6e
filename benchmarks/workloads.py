"""The datasets that the benchmarks load. All are generated."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float32, Int64
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms


class Workload(NamedTuple):
    name: str
    batch_size: int
    make: Callable[[], Dataset]
    schema: Any
    annotation: Any  # the same shapes for jaxtyping


class Windows(Dataset):
    def __init__(self, size=40_000):
        self.table = np.random.rand(min(size, 40_000) + 89, 4).astype(np.float32)
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        start = index % 40_000
        return self.table[start : start + 90]


class Tokens(Dataset):
    def __init__(self):
        self.columns = {name: torch.randint(0, 2, (12_000, 128)) for name in ("ids", "types", "mask")}

    def __len__(self):
        return 12_000

    def __getitem__(self, index):
        return {**{name: column[index] for name, column in self.columns.items()}, "label": index % 2}


class Rows(Dataset):
    """`size` samples that cycle through the rows of `store`."""

    def __init__(self, store, size):
        self.store, self.size = store, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.store[index % len(self.store)], index % 10


class Photos(Dataset):
    def __init__(self):
        self.files = []
        for _ in range(64):
            pixels = Image.fromarray(np.random.randint(0, 256, (48, 64, 3), np.uint8))
            pixels.resize((500, 375), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())
        self.transform = transforms.Compose([transforms.RandomCrop(224), transforms.ToTensor()])

    def __len__(self):
        return 1024

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.files[index % 64]))), index % 10


IMAGE = ("float32[3, 224, 224]", "int[] in 0..9"), tuple[Float32[Tensor, "3 224 224"], int]
WORKLOADS = [
    Workload(
        "TensorDataset, 32 floats and a label",
        256,
        lambda: TensorDataset(torch.rand(60_000, 32), torch.randint(0, 10, (60_000,))),
        ("float32[32]", "int[] in 0..9"),
        tuple[Float32[Tensor, "32"], Int64[Tensor, ""]],
    ),
    Workload("NumPy windows, 90×4", 64, Windows, "float32[90, 4]", Float32[np.ndarray, "90 4"]),
    Workload(
        "Dict of three 128-token tensors and a label",
        32,
        Tokens,
        {"ids": "int64[128]", "types": "int64[128]", "mask": "int64[128]", "label": int},
        dict[str, Int64[Tensor, "128"] | int],
    ),
    Workload(
        "NumPy spectrograms, 1×128×94",
        32,
        lambda: Rows(np.random.rand(2000, 1, 128, 94).astype(np.float32), 10_000),
        ("float32[1, 128, 94]", "int[] in 0..9"),
        tuple[Float32[np.ndarray, "1 128 94"], int],
    ),
    Workload("Image tensors, 3×224×224", 64, lambda: Rows(torch.rand(512, 3, 224, 224), 2048), *IMAGE),
    Workload("JPEG decode and random crop", 64, Photos, *IMAGE),
]


def read(batch):
    """Touch every value, as a training step would."""
    if isinstance(batch, Tensor):
        batch.sum()
    else:
        for field in batch.values() if isinstance(batch, dict) else batch:
            read(field)
