"""Wrong programs and their right twins, on the batch itself and on a copy, as a GPU would hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import Net, warned
from safeloader import BatchAxisError, SafeDataLoader, guard

B = 6


def encoder(batch_first):
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first), 1, enable_nested_tensor=False
    )


def layer(make, run=lambda m, x, y: m.layer(x)):
    return lambda: Net(run, layer=make())


def linear(features, run):
    return layer(lambda: nn.Linear(features, 1), run)


WRONG = {
    "conv2d": ("batch-as-channels", (8, 5), layer(lambda: nn.Conv2d(B, 2, 3))),
    "conv1d": ("batch-as-channels", (9,), layer(lambda: nn.Conv1d(B, 2, 3))),
    "conv3d": ("batch-as-channels", (5, 5, 5), layer(lambda: nn.Conv3d(B, 2, 3))),
    "transposed": ("batch-as-channels", (8, 5), layer(lambda: nn.ConvTranspose2d(B, 2, 3))),
    "torch crashes": ("batch-as-channels", (8, 5), layer(lambda: nn.Conv2d(1, 2, 3))),
    "functional": (
        "batch-as-channels",
        (8, 5),
        layer(lambda: nn.Conv2d(B, 2, 3), lambda m, x, y: F.conv2d(x, m.layer.weight)),
    ),
    "unsqueeze(0)": (
        "batch-as-channels",
        (8, 5),
        layer(lambda: nn.Conv2d(B, 2, 3), lambda m, x, y: m.layer(x.relu()[None])),
    ),
    "lstm": ("batch-as-time", (9, 4), layer(lambda: nn.LSTM(4, 3))),
    "square gru": ("batch-as-time", (B, 4), layer(lambda: nn.GRU(4, 3))),
    "rnn on vectors": ("batch-as-time", (4,), layer(lambda: nn.RNN(4, 3, batch_first=True))),
    "attention": (
        "batch-as-time",
        (9, 4),
        layer(lambda: nn.MultiheadAttention(4, 2), lambda m, x, y: m.layer(x, x, x)),
    ),
    "encoder": ("batch-as-time", (9, 4), layer(lambda: encoder(False))),
    "view for transpose": (
        "batch-as-time",
        (9, 4),
        layer(lambda: nn.LSTM(4, 3), lambda m, x, y: m.layer(x.view(9, B, 4))),
    ),
    "flatten": ("batch-as-features", (2, 4), linear(B * 8, lambda m, x, y: m.layer(x.flatten()))),
    "view": ("batch-as-features", (3, 4), linear(8, lambda m, x, y: m.layer(x.view(-1, 8)))),
    "scalars": ("batch-as-features", (), linear(B, lambda m, x, y: m.layer(x))),
    "mse": ("loss-broadcast", (4,), linear(4, lambda m, x, y: F.mse_loss(m.layer(x), y))),
    "own loss": ("loss-broadcast", (4,), linear(4, lambda m, x, y: ((m.layer(x) - y) ** 2).mean())),
    "softmax": ("softmax-over-batch", (5, 4), linear(4, lambda m, x, y: m.layer(x).softmax(0))),
    "last sample": ("one-sample-output", (5, 4), linear(4, lambda m, x, y: m.layer(x)[-1])),
}
RIGHT = {
    "conv2d": ((8, 5), layer(lambda: nn.Conv2d(1, B, 3), lambda m, x, y: m.layer(x.unsqueeze(1)))),
    "as many channels": ((B, 8, 5), layer(lambda: nn.Conv2d(B, B, 3))),
    "grouped": ((8, 5), layer(lambda: nn.Conv2d(B, B, 3, groups=B), lambda m, x, y: m.layer(x[None]))),
    "one by one": (
        (3, 8, 5),
        layer(lambda: nn.Conv2d(3, B, 3), lambda m, x, y: torch.stack([m.layer(each) for each in x])),
    ),
    "frames": ((2, 3, 8, 5), layer(lambda: nn.Conv2d(3, 2, 3), lambda m, x, y: m.layer(x.flatten(0, 1)))),
    "permuted lstm": ((B, 4), layer(lambda: nn.LSTM(4, 3), lambda m, x, y: m.layer(x.permute(1, 0, 2)))),
    "batch first": ((B, 4), layer(lambda: nn.GRU(4, 3, batch_first=True), lambda m, x, y: m.layer(x)[0][:, -1])),
    "encoder": ((B, 4), layer(lambda: encoder(True))),
    "tokens": ((9, 4), linear(4, lambda m, x, y: m.layer(x.reshape(-1, 4)))),
    "contrastive": ((4,), linear(4, lambda m, x, y: (m.layer(x) @ m.layer(x).T).softmax(0))),
    "pairs": ((4,), linear(4, lambda m, x, y: (m.layer(x) - y[None]).relu().mean())),
    "mse": ((4,), linear(4, lambda m, x, y: F.mse_loss(m.layer(x).squeeze(1), y))),
    "masked": ((4,), linear(4, lambda m, x, y: m.layer(x)[y > 0].softmax(0))),
}


def checks(model, shape, copies, context=torch.enable_grad):
    loader = SafeDataLoader(TensorDataset(torch.randn(3 * B, *shape), torch.randn(3 * B)), B, shuffle=True)
    with guard(model) as handle, warned(), context():
        try:
            for batch in loader:
                model(*(tensor.clone() if copies else tensor for tensor in batch))
        except BatchAxisError as error:
            assert error.finding == handle.findings[-1]
    return [finding.check for finding in handle.findings]


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("name", WRONG)
def test_wrong(name, copies):
    check, shape, make = WRONG[name]
    assert checks(make(), shape, copies) == [check]


@pytest.mark.parametrize("name", [name for name, (check, *_) in WRONG.items() if check != "loss-broadcast"])
def test_wrong_under_inference_mode(name):
    check, shape, make = WRONG[name]
    assert checks(make().eval(), shape, True, torch.inference_mode) == [check]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("name", RIGHT)
def test_right(name, copies, context):
    shape, make = RIGHT[name]
    assert checks(make(), shape, copies, context) == []


def test_the_message_names_layer_line_and_the_view_behind_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.Linear(8, 2))

        def forward(self, x):
            flat = x.view(-1, 8)
            return self.head(flat)

    guard(model := Model())
    with pytest.raises(BatchAxisError) as caught:
        model(next(iter(SafeDataLoader(torch.randn(B, 3, 4), B))))
    finding = caught.value.finding
    assert finding.layer == "head.0"
    assert "return self.head(flat)" in finding.at
    assert "flat = x.view(-1, 8)" in finding.origin
    assert "x.flatten(1)" in finding.help[0]


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_module():
    guard(loss := nn.MSELoss())
    x, y = next(iter(SafeDataLoader(TensorDataset(torch.randn(B, 4), torch.randn(B)), B)))
    with pytest.raises(BatchAxisError, match="every prediction with every target"):
        loss(nn.Linear(4, 1)(x), y)


def test_batch_size_stands_in_for_our_loader():
    guard(model := nn.LSTM(4, 3), batch_size=B)
    with pytest.raises(BatchAxisError, match="time steps"):
        model(next(iter(DataLoader(torch.randn(B, 9, 4), B))))


def test_with_nothing_known_one_image_only_warns():
    guard(model := nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 2, 3)))
    with warned() as findings:
        model(torch.randn(3, 11, 11))
    assert [finding.level for finding in findings] == ["warning"]


def test_a_preview_of_one_sample_is_fine():
    guard(model := nn.Conv2d(8, 2, 3))
    for batch in SafeDataLoader(torch.randn(16, 8, 7, 7), 8):
        model(batch)
        with torch.no_grad():
            assert model(batch[0]).dim() == model(torch.randn(8, 7, 7)).dim() == 3


def test_warm_up_and_validation_do_not_use_the_guard_up():
    guard(model := Net(lambda m, x: m.layer(x if m.training else x.transpose(0, 1)), layer=nn.GRU(4, 3)))
    data = torch.randn(5 * B, 9, 4)
    for _ in range(30):
        model(torch.randn(9, 2, 4))
    for batch in SafeDataLoader(data, B):
        model.eval()(batch)
    with pytest.raises(BatchAxisError):
        for batch in SafeDataLoader(data, B):
            model.train()(batch)


def test_warn_mode_warns_once_and_explains_a_crash():
    guard(model := nn.Conv2d(B, 2, 3), mode="warn")
    with warned() as findings:
        for _ in range(4):
            model(torch.randn(B, 7, 7))
    assert len(findings) == 1
    guard(model := nn.Conv2d(1, 2, 3), mode="warn")
    with warned(), pytest.raises(RuntimeError, match="channels") as caught:
        model(torch.randn(B, 7, 7))
    assert caught.value.__notes__[0].startswith("safeloader: batch-as-channels")
