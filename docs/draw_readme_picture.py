"""Draw docs/show.png: a batch whose images and masks have been flipped apart, as `safeloader.show` draws it."""

import pathlib
import random

import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import safeloader

SIDE = 192
HOUSE = 1
TREE = 2


def scene(index):
    """Return a drawing of a house and a tree, and its mask."""
    rng = random.Random(index)
    image = Image.new("RGB", (SIDE, SIDE), (150, 200, 240))
    mask = Image.new("L", (SIDE, SIDE))
    ground = rng.randint(125, 150)
    ImageDraw.Draw(image).rectangle((0, ground, SIDE, SIDE), (190, 180, 130))

    left = rng.randint(8, 25)
    trunk = rng.randint(140, 160)
    shapes = [
        ("rectangle", (left, ground - 40, left + 60, ground + 10), (240, 230, 210), HOUSE),
        ("polygon", (left - 6, ground - 40, left + 66, ground - 40, left + 30, ground - 72), (180, 60, 50), HOUSE),
        ("rectangle", (left + 22, ground - 18, left + 38, ground + 10), (90, 60, 40), HOUSE),
        ("rectangle", (trunk - 4, ground - 40, trunk + 4, ground + 18), (100, 70, 40), TREE),
        ("ellipse", (trunk - 24, ground - 90, trunk + 24, ground - 25), (40, 110, 60), TREE),
    ]
    for shape, corners, colour, label in shapes:
        getattr(ImageDraw.Draw(image), shape)(corners, fill=colour)
        getattr(ImageDraw.Draw(mask), shape)(corners, fill=label)
    return image, mask


class Scenes(Dataset):
    """Its fault is that the image and the mask each have a random flip of their own."""

    def __init__(self):
        self.classes = ["background", "house", "tree"]
        self.image_transform = v2.Compose(
            [
                v2.RandomHorizontalFlip(),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )
        self.mask_transform = v2.Compose([v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def __len__(self):
        return 100

    def __getitem__(self, index):
        image, mask = scene(index)
        return {"image": self.image_transform(image), "mask": self.mask_transform(mask)[0].long()}


def draw(path):
    torch.manual_seed(5)
    safeloader.show(DataLoader(Scenes(), batch_size=2), count=2).save(path)


if __name__ == "__main__":
    draw(pathlib.Path(__file__).with_name("show.png"))
