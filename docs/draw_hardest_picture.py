"""Draw docs/hardest.png: the samples of Fashion-MNIST's training set, as it is published, that an MLP fits worst.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.
"""

import argparse
import gzip
import pathlib

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import safeloader

DEBIANS_FOLDER = "/usr/share/datasets/fashion-mnist"
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
EPOCHS = 5


def read_bytes(path, header):
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))


class FashionMNIST(Dataset):
    def __init__(self, folder):
        self.classes = CLASSES
        self.images = read_bytes(folder / "train-images-idx3-ubyte.gz", header=16).view(-1, 1, 28, 28) / 255
        self.labels = read_bytes(folder / "train-labels-idx1-ubyte.gz", header=8).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"image": self.images[index], "label": self.labels[index]}


def draw(dataset, path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, len(CLASSES)))
    optimizer = torch.optim.Adam(model.parameters())
    loader = safeloader.SafeDataLoader(dataset, batch_size=128, shuffle=True)
    with safeloader.guard(model, track_samples=True) as handle:
        for _ in range(EPOCHS):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
                optimizer.step()
        hardest = handle.hardest(8)
    safeloader.show(dataset, [finding.index for finding in hardest]).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=pathlib.Path, default=DEBIANS_FOLDER, help="that of the .gz files")
    folder = parser.parse_args().folder
    if not folder.is_dir():
        parser.error(f"there is no {folder}: run `apt install dataset-fashion-mnist`, or name another folder")
    draw(FashionMNIST(folder), pathlib.Path(__file__).with_name("hardest.png"))


if __name__ == "__main__":
    main()
