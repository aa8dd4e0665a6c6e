"""Swapped channels and a second Normalize, beside the right programs whose colours differ too."""

import pytest
import torch
from torch import nn

from examples import warned
from safeloader import SafeDataLoader, guard

v2 = pytest.importorskip("torchvision.transforms.v2")

IMAGENET = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALVES = v2.Normalize((0.5,) * 3, (0.5,) * 3)
WARM = (0.55, 0.48, 0.38)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def photos(number=96, colour=WARM, variety=0.03):
    base = torch.tensor(colour) + variety * torch.randn(number, 3) + 0.06 * torch.randn(number, 1)
    return (base[:, :, None, None] + 0.13 * torch.randn(number, 3, 8, 8)).clamp(0, 1)


def findings(trained, evaluated, change=torch.clone):
    model = nn.Sequential(nn.Flatten(), nn.Linear(trained[0].numel(), 2))
    handle = guard(model)
    with warned():
        for x in SafeDataLoader(trained, 16, shuffle=True):
            model(change(x)).sum().backward()
        model.eval()
        with torch.no_grad():
            for x in SafeDataLoader(evaluated, 16):
                model(change(x))
    return [finding for finding in handle.findings if finding.check != "not-checked"]


class Transformed:
    def __init__(self, images, *steps):
        self.images, self.transform = images, v2.Compose(steps)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index])


@pytest.mark.parametrize("swapped", [0, 1])
@pytest.mark.parametrize(
    "change", [torch.clone, IMAGENET, HALVES, lambda x: 255 * x, lambda x: IMAGENET(x).permute(0, 2, 3, 1)]
)
def test_either_side_may_be_bgr(swapped, change):
    sides = [photos(), photos(40)]
    assert findings(*sides, change) == []
    sides[swapped] = sides[swapped].flip(1)
    (finding,) = findings(*sides, change)
    assert (finding.check, "BGR and RGB" in finding.problem) == ("input-scale", True)


def test_a_swap_among_varied_photos_before_the_datasets_own_normalize():
    normalise = v2.Normalize((0.6, 0.4, 0.2), (0.1, 0.15, 0.2))
    trained = Transformed(photos(256, variety=0.08), normalise)
    (finding,) = findings(trained, Transformed(photos(200, variety=0.08).flip(1), normalise))
    assert "BGR" in finding.problem


RIGHT = {
    "drift": lambda: (photos(), photos(colour=(0.45, 0.47, 0.49))),
    "nearly a mirror": lambda: (photos(variety=0.003), photos(colour=(0.374, 0.48, 0.556), variety=0.003)),
    "night": lambda: (photos(), photos(colour=(0.18, 0.28, 0.35))),
    "sea": lambda: (photos(), photos(24, (0.3, 0.55, 0.6))),
    "few": lambda: (photos(), photos(8).flip(1)),
    "sorted": lambda: (photos(), torch.cat([photos(64).flip(1), photos(256, (0.59, 0.48, 0.34))])),
    "one class": lambda: (photos(256, variety=0.12), photos(variety=0.01).flip(1)),
    "jitter": lambda: (Transformed(photos(), v2.ColorJitter(0.4, 0.4, 0.4, 0.5)), photos()),
    "grey": lambda: (photos()[:, :1].repeat(1, 3, 1, 1), photos()[:, :1].repeat(1, 3, 1, 1)),
}


@pytest.mark.parametrize("change", [torch.clone, IMAGENET])
@pytest.mark.parametrize("name", RIGHT)
def test_other_colours_are_right(name, change):
    assert findings(*RIGHT[name](), change) == []


@pytest.mark.parametrize("shape", [(3, 64), (3, 8, 8)])
def test_three_sensors_are_no_image(shape):
    def readings():
        return (3 * torch.randn(96, 3, 64) + torch.tensor([2.0, 0, -2])[:, None]).reshape(96, *shape)

    assert findings(readings(), readings().flip(1)) == []


@pytest.mark.parametrize("normalise", [IMAGENET, HALVES])
@pytest.mark.parametrize("side", ["training", "evaluation"])
def test_normalize_twice(side, normalise):
    order = 1 if side == "training" else -1
    sides = [Transformed(photos(), normalise, normalise), Transformed(photos(), normalise)]
    (finding,) = findings(*sides[::order])
    assert finding.origin == f"the {side} transforms have Normalize twice"
    (finding,) = findings(*[normalise(normalise(photos())), normalise(photos())][::order])
    assert f"normalised twice in {side}" in finding.problem


def test_colours_on_a_device_are_not_waited_for(monkeypatch):
    monkeypatch.setattr("safeloader._guard.compat.is_asynchronous", lambda tensor: True)
    monkeypatch.setattr("safeloader._guard.compat.send_to_cpu", lambda tensor: (tensor, lambda: False))
    assert findings(photos(), photos().flip(1)) == []
    monkeypatch.setattr("safeloader._guard.compat.send_to_cpu", lambda tensor: (tensor, lambda: True))
    assert len(findings(photos(), photos().flip(1))) == 1
