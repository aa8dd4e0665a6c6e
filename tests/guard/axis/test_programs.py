"""Whole training steps, where sizes coincide with the batch size and the input is handled before the model sees it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from examples import warned
from safeloader import BatchAxisError, SafeDataLoader, guard

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

B = 6
PROGRAMS = {}


def gives(*checks):
    return lambda program: PROGRAMS.update({program.__name__: (program, list(checks))})


class Net(nn.Module):
    def __init__(self, run, layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.run(*inputs)


class Script:
    def __init__(self, copies):
        self.copies, self.handles = copies, []

    def guard(self, module, *layers, **options):
        module = module if isinstance(module, nn.Module) else Net(module, layers)
        self.handles.append(guard(module, **options))
        return module

    def load(self, *shapes, size=B, **options):
        fields = [torch.randn(2 * size + 1, *shape) if isinstance(shape, tuple) else shape for shape in shapes]
        self.loader = SafeDataLoader(TensorDataset(*fields), size, shuffle=True, **options)
        return map(self.move, self.loader)

    def move(self, value):
        if isinstance(value, torch.Tensor):
            return value.clone() if self.copies else value
        return [self.move(each) for each in value]


def tokens(*shape):
    return torch.randint(5, (2 * B + 1, *shape))


def columns(*joins):
    return lambda samples: tuple(join(list(column)) for join, column in zip(joins, zip(*samples)))


@gives()
def nodes_with_as_many_features_as_graphs(run):
    model = run.guard(nn.Linear(B, 2))
    for x, _ in run.load((5, B), (), collate_fn=columns(torch.cat, torch.stack)):
        model(x)


@gives()
def two_crops_as_wide_as_the_batch(run):
    model = run.guard(nn.Conv2d(3, 2, 3))
    for (x,) in run.load((2, 3, B, B), collate_fn=columns(torch.cat)):
        model(x)


@gives()
def sentence_pairs_as_long_as_the_batch(run):
    model = run.guard(nn.Sequential(nn.Embedding(5, 4), nn.GRU(4, 3, batch_first=True)))
    for (x,) in run.load(tokens(2, B), collate_fn=columns(torch.cat)):
        model(x)


@gives()
def a_collate_that_drops_samples(run):
    model = run.guard(nn.GRU(4, 3, batch_first=True))
    stack = columns(torch.stack, torch.stack)
    for x, _ in run.load((B, 4), (), collate_fn=lambda samples: stack(samples[:4])):
        model(x)


@gives("batch-as-time")
def a_time_major_collate_into_batch_first(run):
    model = run.guard(nn.Sequential(nn.Embedding(5, 4), nn.GRU(4, 3, batch_first=True)))
    for x, _ in run.load(tokens(9), (), collate_fn=columns(pad_sequence, torch.stack)):
        model(x)


@gives()
def a_list_of_three_colour_images_beside_their_labels(run):
    conv = nn.Conv2d(3, 2, 3)
    model = run.guard(lambda images, y: sum(conv(image).mean() for image in images) * y, conv)
    for images, y in run.load((3, 7, 7), (), size=3, collate_fn=columns(list, torch.stack)):
        model(images, y)


@gives()
def one_image_that_is_shaped_like_the_masks(run):
    model = run.guard(nn.Conv2d(3, 2, 3))
    for x, _ in run.load((3, 7, 7), (7, 7), size=3):
        model(x[0])
        model(x[0] / 255)


@gives()
def one_row_that_is_shaped_like_the_labels(run):
    model = run.guard(nn.Linear(B, 2))
    for x, _ in run.load((B,), ()):
        model(x[0] * 2)
        model(x[:1] * 2)
        with torch.no_grad():
            model(x[0] * 2)


@gives("loss-broadcast")
def a_prediction_that_is_shaped_like_one_window(run):
    loss = run.guard(nn.MSELoss())
    for x, y in run.load((B, 1), ()):
        loss(nn.Linear(B, 1)(x[..., 0]), y)


@gives()
def another_batch_size_than_the_one_given(run):
    conv, linear = run.guard(nn.Conv2d(3, 2, 3), batch_size=B), run.guard(nn.Linear(B, 2), batch_size=B)
    rnn = run.guard(nn.GRU(4, 2, batch_first=True), batch_size=B)
    conv(torch.randn(4, 3, B, B)), linear(torch.randn(4, B)), rnn(torch.randn(4, B, 4))


@gives("batch-as-time")
def a_transposed_batch_of_the_size_given(run):
    run.guard(nn.GRU(4, 2, batch_first=True), batch_size=B)(torch.randn(B, 9, 4).transpose(0, 1))


@gives()
def a_preview_after_stock_batches_of_one(run):
    model = run.guard(nn.Conv2d(8, 2, 3))
    for x in DataLoader(torch.randn(3, 8, 5, 5)):
        model(x)
    with torch.no_grad():
        model(x[0])


@gives("batch-as-time")
def a_view_for_a_transpose_before_the_model(run):
    model = run.guard(nn.LSTM(4, 3))
    for (x,) in run.load((9, 4)):
        model(x.view(9, -1, 4))


@gives("batch-as-time")
def images_as_rows_in_evaluation(run):
    model = run.guard(nn.LSTM(4, 3))
    with torch.no_grad():
        for (x,) in run.load((36,)):
            model(x.view(-1, 9, 4))


@gives("batch-as-time")
def micro_batches(run):
    model = run.guard(nn.LSTM(4, 3))
    for (x,) in run.load((9, 4)):
        for part in x.chunk(2):
            model(part)


@gives("batch-as-time")
def the_second_of_two_square_fields(run):
    model = run.guard(nn.LSTM(4, 3))
    for _, x in run.load((B, 4), (B, 4)):
        model(x)


@gives("batch-as-time")
def after_many_loaders(run):
    rnn = nn.GRU(4, 3)
    model = run.guard(lambda x: rnn(x if rnn.training else x.transpose(0, 1)), rnn).eval()
    for _ in range(40):
        model(next(run.load((9, 4)))[0])
    model.train()(next(run.load((9, 4)))[0])


@gives()
def a_table_of_costs_from_a_torch_loss(run):
    loss = run.guard(lambda a, b: F.l1_loss(*torch.broadcast_tensors(a[:, None], b[None]), reduction="none"))
    for x, y in run.load((4,), (3,)):
        loss(nn.Linear(4, 3)(x), y)


@gives("loss-broadcast")
def a_model_that_adds_a_channel_and_computes_its_loss(run):
    body = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Flatten(), nn.Linear(14, 1))
    model = run.guard(lambda x, y: (body(x.unsqueeze(1)) - y).square().mean(), body)
    for batch in run.load((9,), ()):
        model(*batch)


@gives("batch-as-channels")
def a_kernel_that_is_a_plain_tensor(run):
    kernel = torch.ones(1, B, 3, 3)
    model = run.guard(lambda x: F.conv2d(x, kernel))
    model(next(run.load((7, 7)))[0])


@gives("one-sample-output")
def a_slice_of_one_sample(run):
    rnn = nn.GRU(4, 3, batch_first=True)
    model = run.guard(lambda x: rnn(x)[0][-1:], rnn)
    model(next(run.load((9, 4)))[0])


@gives()
def slices_of_every_sample(run):
    linear = nn.Linear(4, 3)
    model = run.guard(lambda x: torch.cat([linear(x[i : i + 1]) for i in range(len(x))]), linear)
    model(next(run.load((9, 4)))[0])


def attention(order):
    project = nn.Linear(4, 8)
    return lambda x: F.scaled_dot_product_attention(*[project(x).unflatten(-1, (2, 4)).permute(order)] * 3), project


@gives("batch-as-time")
def functional_attention_across_samples(run):
    run.guard(*attention((1, 2, 0, 3)))(next(run.load((9, 4)))[0])


@gives()
def functional_attention_across_time(run):
    run.guard(*attention((0, 2, 1, 3)))(next(run.load((B, 4)))[0])


@gives("batch-as-time")
def attention_over_one_step_only_warns(run):
    model = run.guard(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
    model(next(run.load((1, 4)))[0])
    assert [finding.level for finding in run.handles[0].findings] == ["warning"]


@gives("batch-as-time")
def packing_without_batch_first(run):
    run.guard(lambda x: pack_padded_sequence(x, [B] * B))(next(run.load((B, 4)))[0])


@gives("batch-as-time")
def a_cell_that_steps_through_the_samples(run):
    cell = nn.GRUCell(4, 3)
    run.guard(lambda x: cell(x[1], cell(x[0])), cell)(next(run.load((9, 4)))[0])


@gives("batch-as-time")
def one_hot_tokens(run):
    rnn = nn.GRU(5, 3)
    run.guard(lambda x: rnn(F.one_hot(x, 5).float()), rnn)(next(run.load(tokens(9)))[0])


@gives("batch-as-time")
def tokens_that_index_a_table(run):
    rnn, table = nn.GRU(4, 3), nn.Embedding(5, 4)
    run.guard(lambda x: rnn(table.weight[x]), rnn, table)(next(run.load(tokens(9)))[0])


@gives("batch-as-channels")
def spectrograms_with_the_channel_axis_in_front(run):
    conv = nn.Conv2d(B, 2, 3)
    model = run.guard(lambda x: conv(x.stft(16, window=torch.ones(16), return_complex=True).abs()[None]), conv)
    model(next(run.load((64,)))[0])


@gives("batch-as-channels")
def circular_padding(run):
    run.guard(nn.Conv2d(B, 2, 3, padding=1, padding_mode="circular"))(next(run.load((7, 7)))[0])


@gives("not-checked")
def a_loop_over_chosen_images(run):
    conv = nn.Conv2d(B, 2, 3)
    run.guard(lambda x, y: [conv(image) for image in x[y > y.min()]], conv)(*next(run.load((B, 7, 7), ())))


@gives()
def a_table_that_is_spelt_out(run):
    loss = run.guard(lambda scores, y: scores.expand(B, -1).t() - y)
    x, y = next(run.load((4,), ()))
    loss(nn.Linear(4, 1)(x)[:, 0], y)


@gives()
def one_latent_code_as_long_as_the_labels(run):
    generator = run.guard(nn.ConvTranspose2d(B, 3, 4))
    for _ in run.load((3, 4, 4), ()):
        generator(torch.randn(1, B, 1, 1))


@gives()
def time_major_micro_batches_and_doubled_batches(run):
    model = run.guard(nn.GRU(4, 3))
    for (x,) in run.load((B, 3)):
        features = nn.Linear(3, 4)(x)
        model(features[: B // 2].transpose(0, 1))
        model(torch.cat([features, features]).transpose(0, 1))


@gives()
def sequences_as_long_as_another_loaders_batch(run):
    model = run.guard(nn.GRU(4, 3))
    for _, (x,) in zip(run.load((5,)), run.load((B, 3), size=7)):
        model(nn.Linear(3, 4)(x).transpose(0, 1))
        break


def test_warn_mode_explains_a_crash_on_the_short_last_batch():
    guard(model := nn.Conv2d(B, 2, 3), mode="warn")
    with warned(), pytest.raises(RuntimeError, match="channels") as caught:
        for batch in SafeDataLoader(torch.randn(4 * B + 2, 7, 7), B):
            model(batch)
    assert caught.value.__notes__[0].startswith("safeloader: batch-as-channels")


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, copies):
    program, checks = PROGRAMS[name]
    with warned(), contextlib.suppress(BatchAxisError):
        program(run := Script(copies))
    run.loader = None  # or its batches would be evidence in the next test
    assert [finding.check for handle in run.handles for finding in handle.findings] == checks
