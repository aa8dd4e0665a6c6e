"""Each usual fault of a dtype or a shape gets its fix, and the program with that fix runs."""

import pytest
import torch
import torch.nn.functional as F
from steps import failure, mlp, rows, train
from torch import nn, rand

from examples import Net
from safeloader import SafeDataLoader, explain, guard


def anything(out, _):
    return out[0].sum()


def ids(*shape):
    return torch.randint(3, shape)


def lenet():
    def run(model, x):
        x = model.conv(x)
        x = x.view(-1, 4 * 5 * 5)
        return model.head(x)

    return Net(run, conv=nn.Conv2d(1, 4, 3), head=nn.Linear(100, 3))


def unet():
    def run(model, x):
        skip = F.max_pool2d(model.conv(x), 2)
        grown = F.interpolate(F.max_pool2d(skip, 2), scale_factor=2)
        return torch.cat([grown, skip], 1)

    return Net(run, conv=nn.Conv2d(1, 4, 1))


def unet_with_a_stack():
    def run(model, x):
        skips = [F.max_pool2d(model.conv(x), 2)]
        x = F.max_pool2d(skips[0], 2)
        return torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)

    return Net(run, conv=nn.Conv2d(1, 4, 1))


def attention():
    return Net(lambda m, x: m.attend(x, x, x), attend=nn.MultiheadAttention(6, 2, batch_first=True))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_size, self.patch_size, self.num_channels, self.conv = 12, 4, 3, nn.Conv2d(3, 4, 4, 4)

    def forward(self, images):
        if images.shape[1:] != (3, 12, 12):
            raise ValueError("no")
        return self.conv(images)


class Padded(nn.Conv2d):
    def forward(self, x):
        x = F.pad(x, [0, 1, 0, 1])
        return F.conv2d(x, self.weight)


def conv(channels=3):
    return nn.Conv2d(channels, 3, 3, padding=1)


# The model, a wrong input, the right one, and words of the help.
INPUTS = {
    "float64": (mlp, lambda: rand(6).double(), lambda: rand(6), ".float()"),
    "half": (mlp, lambda: rand(6).bfloat16(), lambda: rand(6), "autocast"),
    "bytes": (conv, lambda: ids(3, 9, 9).byte(), lambda: rand(3, 9, 9), "divide by 255"),
    "float ids": (lambda: nn.Embedding(3, 4), lambda: ids(5).float(), lambda: ids(5), ".long()"),
    "alpha": (conv, lambda: rand(4, 9, 9), lambda: rand(3, 9, 9), 'alpha, open the image with .convert("RGB")'),
    "grey": (conv, lambda: rand(1, 9, 9), lambda: rand(3, 9, 9), "in_channels=1"),
    "colour": (lambda: conv(1), lambda: rand(3, 9, 9), lambda: rand(1, 9, 9), '.convert("L")'),
    "channels last": (conv, lambda: rand(9, 9, 3), lambda: rand(3, 9, 9), ".permute(0, 3, 1, 2)"),
    "time first": (lambda: nn.Conv1d(5, 4, 3), lambda: rand(20, 5), lambda: rand(5, 20), ".transpose(1, 2)"),
    "extra axis": (conv, lambda: rand(1, 3, 9, 9), lambda: rand(3, 9, 9), ".squeeze(1)"),
    "no channel": (lambda: nn.BatchNorm2d(1), lambda: rand(9, 9), lambda: rand(1, 9, 9), ".unsqueeze(1)"),
    "subclass": (lambda: Padded(3, 4, 2), lambda: rand(4, 9, 9), lambda: rand(3, 9, 9), '.convert("RGB")'),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True), lambda: rand(4, 9), lambda: rand(3, 9), "features=4"),
    "batch norm": (lambda: nn.BatchNorm1d(3), lambda: rand(3, 9, 9), lambda: rand(3, 9), "BatchNorm2d"),
    "columns": (mlp, lambda: rand(7), lambda: rand(6), "in_features=7"),
    "not flat": (mlp, lambda: rand(2, 3), lambda: rand(6), ".flatten(1)"),
    "one feature": (lambda: nn.GRU(1, 4, batch_first=True), lambda: rand(9), lambda: rand(9, 1), ".unsqueeze(-1)"),
    "attention": (attention, lambda: rand(5, 10), lambda: rand(5, 6), "embed_dim=10"),
    "layer norm": (lambda: nn.LayerNorm(6), lambda: rand(6, 5), lambda: rand(5, 6), ".movedim(1, -1)"),
    "group norm": (lambda: nn.GroupNorm(2, 6), lambda: rand(4, 5), lambda: rand(6, 5), "num_channels=4"),
    "too small": (lambda: nn.Conv2d(1, 2, 5), lambda: rand(1, 4, 4), lambda: rand(1, 5, 5), "larger size"),
    "view": (lenet, lambda: rand(1, 9, 9), lambda: rand(1, 7, 7), "in_features=196"),
    "skip": (unet, lambda: rand(1, 18, 18), lambda: rand(1, 32, 32), "multiple of 32"),
    "popped skip": (unet_with_a_stack, lambda: rand(1, 32, 18), lambda: rand(1, 32, 32), "multiple of 32"),
    "patches": (Patches, lambda: rand(3, 16, 16), lambda: rand(3, 12, 12), "resize the images to 12 x 12"),
    "grey patches": (Patches, lambda: rand(1, 12, 12), lambda: rand(3, 12, 12), "num_channels=1"),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_that_a_layer_cannot_take(name):
    model, wrong, right, words = INPUTS[name]
    finding = failure(model(), [(wrong(), 0) for _ in range(16)], anything)
    (advice,) = finding.help
    assert (words in advice, finding.index, finding.blame) == (True, None, "nothing"), finding
    train(model(), [(right(), 0) for _ in range(16)], anything)


def one_hot():
    return F.one_hot(ids(), 3)


BINARY = F.binary_cross_entropy_with_logits

# The shape of a sample's output, the loss, a wrong target, the right one, and words of the help.
TARGETS = {
    "float classes": ((3,), F.cross_entropy, lambda: ids().float(), ids, "cast it with .long()"),
    "int32 classes": ((3,), nn.NLLLoss(), lambda: ids().int(), ids, "cast it with .long()"),
    "amounts": ((3,), F.cross_entropy, lambda: rand(()), ids, "MSELoss"),
    "mask": ((3, 5, 6), nn.CrossEntropyLoss(), lambda: ids(1, 5, 6), lambda: ids(5, 6), ".squeeze(1)"),
    "colour mask": ((4, 5, 6), F.cross_entropy, lambda: ids(5, 6, 3), lambda: ids(5, 6), "colour"),
    "small mask": ((3, 5, 6), F.cross_entropy, lambda: ids(4, 4), lambda: ids(5, 6), "F.interpolate"),
    "one-hot": ((3,), F.cross_entropy, one_hot, ids, ".argmax(1)"),
    "float one-hot": ((3,), F.nll_loss, lambda: one_hot().float(), ids, ".argmax(1)"),
    "classes last": ((5, 3), F.cross_entropy, lambda: ids(5), lambda: ids(3), "movedim(-1, 1)"),
    "every step": ((5, 3), F.cross_entropy, ids, lambda: ids(3), "[:, -1]"),
    "integers": ((1,), BINARY, lambda: ids(1) % 2, lambda: rand(1), ".float()"),
    "no axis": ((1,), nn.BCEWithLogitsLoss(), lambda: rand(()), lambda: rand(1), ".unsqueeze(1)"),
    "class numbers": ((3,), BINARY, ids, lambda: one_hot().float(), "F.one_hot(target, 3)"),
    "columns": ((3,), F.l1_loss, lambda: rand(2), lambda: rand(3), "give the head 2 outputs"),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", TARGETS)
def test_a_target_that_a_loss_cannot_take(name):
    shape, loss, wrong, right, words = TARGETS[name]
    finding = failure(nn.PReLU(), [(rand(shape), wrong()) for _ in range(16)], loss)
    (advice,) = finding.help
    assert (words in advice, finding.index, finding.blame) == (True, None, "nothing"), finding
    train(nn.PReLU(), [(rand(shape), right()) for _ in range(16)], loss)


def test_samples_that_are_lists_of_numbers():
    finding = failure(mlp(), [(rand(6).tolist(), 0) for _ in range(16)], ignore="transposed-list")
    assert finding.problem == "the input is a list of tensors, but layer 0 (Linear) takes one tensor"
    assert "torch.tensor(values)" in finding.help[0]


def test_two_faults_share_one_line():
    finding = failure(conv(), [(ids(9, 9, 3).byte(), 0) for _ in range(16)], anything)
    (advice,) = finding.help
    assert ".permute(0, 3, 1, 2)" in advice and ".float()" in advice


def test_autocast_is_no_fault_of_the_dtype():
    with torch.autocast("cpu"):
        finding = failure(nn.Sequential(nn.Linear(6, 8), nn.Linear(9, 4)), [(rand(6), 0) for _ in range(16)])
    assert finding.help == ("set in_features=8, or have the layer before it give 9",)


def test_logits_for_probabilities():
    finding = failure(nn.PReLU(), [(rand(1) + 2, rand(1)) for _ in range(16)], nn.BCELoss())
    assert (finding.index, "BCEWithLogitsLoss" in finding.help[0]) == (None, True)


def test_a_state_that_shows_the_batch_to_be_first():
    model = Net(lambda m, x: m.rnn(x, torch.zeros(1, 8, 4)), rnn=nn.GRU(3, 4))
    finding = failure(model, [(rand(5, 3), 0) for _ in range(16)], anything, guarded={"ignore": "batch-as-time"})
    assert "batch_first=True" in finding.help[0]


def test_a_join_that_fails_for_its_channels_is_not_blamed_on_the_size():
    def run(model, x):
        other = model.conv(x)
        return x + other

    finding = failure(Net(run, conv=conv(2)), [(rand(2, 9, 9), 0) for _ in range(16)], anything)
    assert finding.help == () and len(finding.inputs) == 2


def test_the_axis_that_a_tokenizer_adds():
    class Encoder(nn.Embedding):
        def forward(self, input_ids):
            _, length = input_ids.shape
            return super().forward(input_ids) / length

    assert ".squeeze(0)" in failure(Encoder(3, 4), [(ids(1, 7), 0) for _ in range(16)], anything).help[0]


@pytest.mark.parametrize(
    ("model", "loss"), [(lambda: nn.Embedding(7, 4), anything), (lambda: nn.Embedding(9, 7), None)]
)
def test_ids_or_labels_that_count_from_one(model, loss):
    finding = failure(model(), [(1 + number % 7, 1 + number % 7) for number in range(64)], loss)
    assert (finding.index, "subtract 1" in finding.help[0]) == (None, True)


def test_one_label_past_the_last_is_a_slip_where_the_dataset_has_a_zero():
    labels = torch.tensor([1, 2, 3, 4, 1, 2, 3, 1] + [0, 1, 2, 3] * 14)
    finding = failure(mlp(), torch.utils.data.TensorDataset(rand(64, 6), labels))
    assert (finding.index, "subtract" in finding.help[0]) == (3, False)


def test_a_mask_of_black_and_white():
    finding = failure(conv(), [(rand(3, 9, 9), ids(9, 9) % 2 * 255) for _ in range(16)])
    assert finding.problem.startswith("every sample") and "divide it by 255" in finding.help[0]


def test_nodes_that_count_from_one():
    geometric = pytest.importorskip("torch_geometric")
    ring = torch.stack([torch.arange(6), torch.arange(6).roll(1)])
    graphs = [geometric.data.Data(x=rand(6, 5), edge_index=ring + 1) for _ in range(16)]
    with guard(model := geometric.nn.SAGEConv(5, 2)), pytest.raises((IndexError, RuntimeError)) as caught:
        for batch in SafeDataLoader(graphs, 8, collate_fn=geometric.data.Batch.from_data_list):
            model(batch.x, batch.edge_index)
    finding = explain(caught.value)
    assert finding.problem.startswith("batch['edge_index'] numbers the nodes from 1 to 48")
    assert (finding.index, "subtract 1" in finding.help[0]) == (None, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.double(), "batch[0] is float32 as the loader gives it"),
        (lambda x: x.permute(0, 2, 3, 1), "batch[0] is [8, 3, 9, 9] as the loader gives it"),
        (lambda x: x.unsqueeze(1), "remove the step that changes its axes"),
    ],
)
def test_a_fault_that_the_program_makes_of_a_right_field_is_to_be_undone(change, words):
    model = Net(lambda m, x: m.conv(change(x)), conv=conv())
    assert words in failure(model, [(rand(3, 9, 9), 0) for _ in range(16)], anything).help[0]


def test_a_change_is_not_to_be_undone_if_the_field_would_not_fit_either():
    model = Net(lambda m, x: m.body(x.double()), body=mlp())
    assert ".float()" in failure(model, [(ids(6), 0) for _ in range(16)]).help[0]


LOSSES = {
    "swapped": (lambda out, y: F.cross_entropy(y, out), "swap"),
    "argmax": (lambda out, y: F.cross_entropy(out.argmax(1), y), "without argmax"),
    "five weights": (lambda out, y: F.cross_entropy(out, y, weight=rand(5)), "one weight for each class"),
    "float64 weights": (nn.CrossEntropyLoss(rand(4).double()), ".float()"),
    "cast labels": (lambda out, y: F.cross_entropy(out, y.float()), "remove the cast"),
    "shifted labels": (lambda out, y: F.cross_entropy(out, y - 1), "what the loop subtracts"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_is_called_wrongly_on_right_data(name):
    loss, words = LOSSES[name]
    finding = failure(mlp(), rows(), loss)
    assert (finding.index, words in finding.help[0]) == (None, True), finding


def test_a_one_hot_target_that_the_model_flattens():
    finding = failure(nn.PReLU(), [(rand(3), one_hot()) for _ in range(16)], lambda out, y: F.nll_loss(out, y.view(-1)))
    assert ".argmax(-1)" in finding.help[0]


def test_tokens_that_are_shifted_on_one_side_only():
    def loss(out, y):
        return F.cross_entropy(out[:, :-1].flatten(0, 1), y.flatten())

    finding = failure(nn.Embedding(3, 3), [(ids(5), ids(5)) for _ in range(16)], loss)
    assert finding.help == ("flatten or cut the output and the target alike",)


def test_the_pair_of_a_recurrent_layer():
    model = nn.Sequential(nn.GRU(3, 4, batch_first=True), nn.Linear(4, 2))
    assert "item 0" in failure(model, [(rand(5, 3), 0) for _ in range(16)]).help[0]


def test_axes_that_are_wrong_inside_the_model_are_to_be_moved_there():
    model = nn.Sequential(nn.Embedding(3, 6), nn.Conv1d(6, 2, 1))
    assert failure(model, [(ids(5), 0) for _ in range(16)]).help[0].endswith(".transpose(1, 2) just before that layer")


def test_an_axis_is_not_to_be_removed_where_the_batch_would_then_pass_as_one_sequence():
    model = Net(lambda m, x: m.rnn(x.unsqueeze(2)), rnn=nn.GRU(6, 4, batch_first=True))
    assert ".movedim(1, -1)" in failure(model, rows(), anything).help[0]
