"""The datasets that the benchmarks load. All are generated."""

import io
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset, get_worker_info


class Workload(NamedTuple):
    name: str
    batch_size: int
    make: Callable[[], Dataset]
    schema: Any
    collate: Any = None
    has_peers: bool = False
    is_large: bool = False  # its peak memory is measured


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
        from torchvision import transforms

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


class TokenStream(IterableDataset):
    def __init__(self):
        self.rows = Tokens()

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id if info else 0, len(self.rows), info.num_workers if info else 1):
            yield self.rows[index]


class Files(Dataset):
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.paths = [str(pathlib.Path(self.folder.name, f"{number}.npy")) for number in range(3000)]
        for path in self.paths:
            np.save(path, np.random.rand(3, 32, 32).astype(np.float32))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index]), index % 10


class Scenes(Dataset):
    """Each sample is made from stored bytes, as a detection dataset makes it."""

    def __init__(self):
        self.images = torch.randint(256, (64, 3, 320, 320), dtype=torch.uint8)
        self.boxes = [boxes_inside(320, 1 + number % 7).tolist() for number in range(64)]

    def __len__(self):
        return 800

    def __getitem__(self, index):
        boxes = self.boxes[index % 64]
        target = {"boxes": torch.tensor(boxes), "labels": torch.ones(len(boxes), dtype=torch.int64)}
        return self.images[index % 64] / 255, target


def boxes_inside(side, number):
    starts, sizes = (torch.rand(2, number, 2) * (side // 2 - 1)) + 1
    return torch.cat([starts, starts + sizes], dim=1)


def lengths(number, least, most):
    return torch.randint(least, most + 1, (number,)).tolist()


def padded(samples):
    sequences, labels = zip(*samples)
    return pad_sequence(sequences, batch_first=True), torch.tensor(labels)


def padded_lists(samples):
    longest = max(len(sample["ids"]) for sample in samples)
    batch = {
        key: torch.tensor([sample[key] + [0] * (longest - len(sample[key])) for sample in samples])
        for key in ("ids", "mask")
    }
    return {**batch, "label": torch.tensor([sample["label"] for sample in samples])}


def as_lists(samples):
    return tuple(zip(*samples))


def token_lists():
    return [{"ids": lengths(n, 1, 29_999), "mask": [1] * n, "label": n % 2} for n in lengths(6000, 20, 200)]


def table():
    import datasets

    ids = np.random.randint(30_000, size=(3000, 128))
    return datasets.Dataset.from_dict({"ids": ids, "mask": np.ones_like(ids), "label": np.arange(3000) % 2})


def hugging_face(samples):
    import transformers

    return transformers.default_data_collator(samples)


def graphs():
    from torch_geometric.data import Data

    return [
        Data(x=torch.rand(n, 16), edge_index=torch.randint(n, (2, 3 * n)), y=torch.tensor([n % 2]))
        for n in lengths(4000, 10, 40)
    ]


def join_graphs(samples):
    from torch_geometric.data import Batch

    return Batch.from_data_list(samples)


LABEL = "int[] in 0..9"
IMAGE = ("float32[3, 224, 224]", LABEL)
TOKENS = {"ids": "int64[128]", "types": "int64[128]", "mask": "int64[128]", "label": int}
TEXT = {"ids": "int[T] in 0..29999", "mask": "int[T] in 0..1", "label": "int[] in 0..1"}
ROW = {"ids": "int[128]", "mask": "int[128]", "label": int}
WORKLOADS = [
    Workload(
        "TensorDataset, 32 floats and a label",
        256,
        lambda: TensorDataset(torch.rand(60_000, 32), torch.randint(0, 10, (60_000,))),
        ("float32[32]", LABEL),
    ),
    Workload("NumPy windows, 90×4", 64, Windows, "float32[90, 4]"),
    Workload("Dict of three 128-token tensors and a label", 32, Tokens, TOKENS, has_peers=True),
    Workload(
        "NumPy spectrograms, 1×128×94",
        32,
        lambda: Rows(np.random.rand(2000, 1, 128, 94).astype(np.float32), 10_000),
        ("float32[1, 128, 94]", LABEL),
        has_peers=True,
    ),
    Workload(
        "Image tensors, 3×224×224",
        64,
        lambda: Rows(torch.rand(512, 3, 224, 224), 2048),
        IMAGE,
        has_peers=True,
        is_large=True,
    ),
    Workload("JPEG decode and random crop", 64, Photos, IMAGE, has_peers=True, is_large=True),
    Workload(
        "Token tensors of 20 to 200, pad_sequence",
        32,
        lambda: Rows([torch.randint(30_000, (n,)) for n in lengths(4000, 20, 200)], 24_000),
        ("int64[T] in 0..29999", LABEL),
        padded,
    ),
    Workload(
        "Speech features, T×80, pad_sequence",
        16,
        lambda: Rows([torch.rand(n, 80) for n in lengths(500, 100, 600)], 6000),
        ("float32[T, 80]", LABEL),
        padded,
        is_large=True,
    ),
    Workload("Dicts of Python int lists, padded", 16, token_lists, TEXT, padded_lists),
    Workload("A datasets table, default_data_collator", 32, table, ROW, hugging_face),
    Workload("The same, in torch format", 32, lambda: table().with_format("torch"), ROW, hugging_face),
    Workload(
        "Detection, 320×320 images in lists",
        4,
        Scenes,
        ("float32[3, H, W]", {"boxes": "float32[N, 4]", "labels": "int64[N]"}),
        as_lists,
        is_large=True,
    ),
    Workload("A stream of token dicts", 16, TokenStream, TOKENS),
    Workload("PyG graphs", 32, graphs, {"x": "float32[N, 16]", "edge_index": "int64[2, E]"}, join_graphs),
    Workload(".npy files, 3×32×32", 32, Files, ("float32[3, 32, 32]", LABEL)),
    Workload("Small vectors", 1, lambda: Rows(torch.rand(4000, 16), 4000), ("float32[16]", LABEL)),
]


def read(batch):
    """Touch every value of every tensor, as a training step would."""
    if isinstance(batch, Tensor):
        batch.sum()
    elif isinstance(batch, (tuple, list)):
        for field in batch:
            read(field)
    else:
        for field in (batch if isinstance(batch, dict) else batch.to_dict()).values():
            if isinstance(field, Tensor):
                field.sum()
