"""`hardest` for each kind of task and loop, and what it says where it cannot rank."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from planted import PLANTED, classes, fit, found, linear, pad, plain_step, tagged, tracked
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from examples import warned
from safeloader import Report, SafeDataLoader, SafeLoaderWarning, exclude, guard, scan
from safeloader._guard.samples import tables


def refusal(handle, **options):
    with pytest.warns(SafeLoaderWarning) as caught:
        assert handle.hardest(5, **options) == []
    [warning] = caught
    return str(warning.message)


def test_wrong_labels_come_first_as_findings_that_blame_nothing():
    handle = tracked(linear(), classes(), source=lambda index: f"{index}.png")
    handle.remove()
    gc.collect()
    findings = handle.hardest(1000)
    assert {finding.index for finding in findings[:4]} == PLANTED
    assert sorted(finding.index for finding in findings) == list(range(128))
    assert [finding.score for finding in findings] == sorted((finding.score for finding in findings), reverse=True)
    first = findings[0]
    assert (first.check, first.seen, first.file, first.blame) == ("hard-sample", 4, f"{first.index}.png", None)
    assert "worth a look" in str(first) and "wrong" not in str(first)
    assert handle.findings == [] and handle.hardest(0) == []


def test_training_is_unchanged_bit_for_bit():
    states = []
    for track_samples in (False, True):
        model = nn.Sequential(linear(12, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        handle = guard(model, track_samples=track_samples)
        fit(model, SafeDataLoader(classes(), 16, shuffle=True))
        states.append([*model.state_dict().values(), torch.get_rng_state()])
    assert all(map(torch.equal, *states)) and handle.hardest(1)


def permuted(model, x, y):
    order = torch.randperm(len(x))
    plain_step(model, x[order], y[order])


def permuted_through_numpy(model, x, y):
    order = torch.randperm(len(x))
    x.numpy()[:] = x[order].numpy()
    plain_step(model, x, y[order])


def in_halves(model, x, y):
    for inputs, labels in zip(x.chunk(2), y.chunk(2)):
        (F.cross_entropy(model(inputs), labels) / 2).backward()


def with_an_attack(model, x, y):
    attacked = (x + torch.randn_like(x)).requires_grad_()
    torch.autograd.grad(F.cross_entropy(model(attacked), y), attacked)
    plain_step(model, x, y)


def with_an_evaluation(model, x, y):
    plain_step(model, x, y)
    with torch.no_grad():
        model(x)
    (0 * F.cross_entropy(model.eval()(x), y)).backward()
    model.train()


def in_bfloat16(model, x, y):
    with torch.autocast("cpu"):
        loss = F.cross_entropy(model(x), y)
    loss.backward()


STEPS = {
    "copied": lambda model, x, y: plain_step(model, x.double().float(), y),
    "rescaled": lambda model, x, y: plain_step(model, (x - 1) / 2, y),
    "rescaled in place": lambda model, x, y: plain_step(model, x.div_(2), y),
    "two passes": lambda model, x, y: (F.cross_entropy(model(x), y) + F.cross_entropy(model(x), y)).backward(),
    "checkpoint": lambda model, x, y: F.cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward(),
    "permuted through NumPy": permuted_through_numpy,
    "weights": lambda model, x, y: F.cross_entropy(model(x), y, torch.tensor([50.0, 1, 1, 1])).backward(),
    **{step.__name__: step for step in (permuted, in_halves, with_an_attack, with_an_evaluation, in_bfloat16)},
}


@pytest.mark.parametrize("step", STEPS)
def test_loops_that_keep_the_proof(step):
    findings = tracked(linear(), classes(), STEPS[step]).hardest(4)
    assert {(finding.index, finding.seen) for finding in findings} == {(index, 4) for index in PLANTED}


@pytest.mark.parametrize("batch_size", [1, 2, 127])
def test_small_batches_and_a_short_last_one(batch_size):
    epochs, rate = (30, 0.05) if batch_size > 2 else (2, 0.01)
    assert found(tracked(linear(), classes(), epochs=epochs, rate=rate, batch_size=batch_size)) == PLANTED


def test_a_scaler_with_steps_that_overflow():
    model = linear()
    handle = guard(model, track_samples=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=3)
    loader = SafeDataLoader(classes(), 16, shuffle=True)
    for _ in range(6):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**24 and found(handle) == PLANTED


def test_class_weights_make_no_class_look_hard():
    model, dataset = linear(), classes()
    step = lambda model, x, y: F.cross_entropy(model(x), y, torch.tensor([1.0, 50, 1, 5])).backward()  # noqa: E731
    findings = tracked(model, dataset, step, epochs=1, rate=0, batch_size=128).hardest(128)
    x, y = dataset[[finding.index for finding in findings]]
    errors = 1 - model.forward(x).softmax(1)[range(128), y]
    assert [finding.score for finding in findings] == pytest.approx((errors / errors.mean()).tolist(), abs=1e-5)


def test_label_smoothing_of_two_classes_is_not_taken_for_class_weights():
    x, y = classes().tensors
    step = lambda model, x, y: F.cross_entropy(model(x), y, label_smoothing=0.2).backward()  # noqa: E731
    assert found(tracked(linear(12, 2), TensorDataset(x, y % 2), step, 8, 0.02)) == PLANTED


def test_a_compiled_model():
    model = torch.compile(WithLoss(lambda loss, logits: logits), backend="aot_eager")
    with pytest.warns(SafeLoaderWarning, match="under torch.compile"):
        handle = tracked(model, classes(), lambda model, x, y: F.cross_entropy(model(x, y), y).backward())
    assert found(handle) == PLANTED


def test_exclude_keeps_the_hardest_samples(tmp_path):
    dataset = classes()
    report = scan(dataset, num_workers=0, progress=False)
    report.findings.extend(hardest := tracked(linear(), dataset).hardest(4))
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").findings == hardest
    with warned():
        assert len(exclude(dataset, tmp_path / "report.json")) == 128


def test_a_model_that_ends_in_log_softmax():
    model = nn.Sequential(linear(), nn.LogSoftmax(1))
    assert found(tracked(model, classes(), lambda model, x, y: F.nll_loss(model(x), y).backward())) == PLANTED


class WithLoss(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.net, self.returns = linear(), returns

    def forward(self, x, y):
        logits = self.net(x)
        return self.returns(F.cross_entropy(logits, y), logits)


@pytest.mark.parametrize(
    "returns",
    [lambda loss, logits: (loss,), lambda loss, logits: (loss, logits), lambda loss, logits: (loss, logits.double())],
    ids=["alone", "with logits", "with a copy"],
)
def test_a_model_that_computes_its_loss(returns):
    assert found(tracked(WithLoss(returns), classes(), lambda model, x, y: model(x, y)[0].backward())) == PLANTED


@pytest.mark.parametrize("is_frozen", [False, True])
def test_parts_that_are_called_one_by_one(is_frozen):
    def step(model, x, y):
        with torch.set_grad_enabled(not is_frozen):
            features = model.body(x)
        logits = model.head(features if is_frozen else features.relu())
        F.cross_entropy(logits, y).backward()

    model = nn.ModuleDict({"body": linear(12, 32), "head": nn.Linear(32, 4)})
    findings = tracked(model, classes(), step, rate=0.01).hardest(4)
    assert {(finding.index, finding.seen) for finding in findings} == {(index, 4) for index in PLANTED}


def regression():
    x = torch.randn(128, 12, generator=torch.Generator().manual_seed(0))
    y = x.sum(1, keepdim=True) / 4
    y[list(PLANTED)] += 5
    return TensorDataset(x, y)


def test_regression_and_the_loss_that_cannot_rank():
    def step_with(loss):
        return lambda model, x, y: loss(model(x), y).backward()

    assert found(tracked(linear(12, 1), regression(), step_with(F.mse_loss))) == PLANTED
    for batch_size in (1, 16):
        handle = tracked(linear(12, 1), regression(), step_with(F.l1_loss), epochs=1, batch_size=batch_size)
        assert "the same gradient" in refusal(handle)


def images():
    return torch.randn(128, 1, 20, 20, generator=torch.Generator().manual_seed(0))


def test_masks_whose_pixels_are_mostly_ignored():
    masks = (images()[:, 0] > 0).long()
    for index in PLANTED:
        masks[index] = 1 - masks[index]
        masks[index, :, 1:] = -100
    torch.manual_seed(0)
    assert found(tracked(nn.Conv2d(1, 2, 1), TensorDataset(images(), masks), rate=0.1)) == PLANTED


def test_images_with_a_blank_top_that_the_loop_flattens_and_rescales():
    x, y = classes(width=400).tensors
    dataset = TensorDataset(F.pad(x.view(-1, 20, 20), (0, 0, 20, 0)), y)
    for change in (lambda x: x.flatten(1), lambda x: x / 2):
        handle = tracked(linear(800), dataset, lambda model, x, y: plain_step(model, change(x), y), rate=0.001)  # noqa: B023
        assert found(handle) == PLANTED


class Tagger(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.arrange = nn.Embedding(20, 16), nn.Linear(16, 5), arrange

    def forward(self, tokens):
        return self.arrange(self.head, self.table(tokens))


LAYOUTS = {
    "classes last": (lambda head, x: head(x), lambda out, y: (out.flatten(0, 1), y.flatten())),
    "classes second": (lambda head, x: head(x).transpose(1, 2), lambda out, y: (out, y)),
    "flat": (lambda head, x: head(x.flatten(0, 1)), lambda out, y: (out, y.flatten())),
    "turned and flat": (lambda head, x: head(x.transpose(0, 1)).flatten(0, 1), lambda out, y: (out, y.T.flatten())),
}


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_long_text_is_not_hard_for_its_length(layout, batch_first):
    arrange, pair = LAYOUTS[layout]
    step = lambda model, x, y: F.cross_entropy(*pair(model(x), y)).backward()  # noqa: E731
    handle = tracked(Tagger(arrange), tagged(), step, collate_fn=lambda samples: pad(samples, batch_first))
    assert found(handle) == PLANTED


@pytest.mark.parametrize("turned_by", ["nothing", "collate", "loop"])
def test_texts_that_are_as_long_as_the_batch(turned_by):
    def step(model, x, y):
        if turned_by == "loop":
            x, y = x.T, y.T
        F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()

    tokens = torch.randint(1, 20, (128, 16), generator=torch.Generator().manual_seed(0))
    samples = [(row, (row + (index in PLANTED)) % 5) for index, row in enumerate(tokens)]
    collate = lambda samples: pad(samples, turned_by != "collate")  # noqa: E731
    assert found(tracked(Tagger(lambda head, x: head(x)), samples, step, collate_fn=collate)) == PLANTED


def test_a_batch_of_two_in_a_list_is_no_list_of_two_samples():
    collate = lambda samples: default_collate(samples)  # noqa: E731
    assert found(tracked(linear(), classes(), epochs=2, rate=0.01, batch_size=2, collate_fn=collate)) == PLANTED


@pytest.mark.parametrize("move", [lambda z: z + z[torch.randperm(16)], lambda z: torch.cat([z[8:], z[:8]])])
def test_features_that_are_moved_between_two_parts_are_not_ranked(move):
    def step(model, x, y):
        features = model.body(x)
        F.cross_entropy(model.head(move(features)), y).backward()

    model = nn.ModuleDict({"body": linear(12, 32), "head": nn.Linear(32, 4)})
    assert "9 in 10" in refusal(tracked(model, classes(), step, epochs=1))


@pytest.mark.parametrize("where", ["loop", "collate"])
def test_images_whose_channels_are_moved_to_the_front(where):
    def turned(x, y):
        return x.permute(0, 3, 1, 2).contiguous() / 2, y

    x, y = classes(width=768).tensors
    dataset = TensorDataset(x.view(-1, 16, 16, 3), y)
    options = {"step": lambda model, x, y: plain_step(model, *turned(x, y))}
    if where == "collate":
        options = {"collate_fn": lambda samples: turned(*default_collate(samples))}
    assert found(tracked(linear(768), dataset, rate=0.001, **options)) == PLANTED


def test_a_collate_that_rounds_to_bfloat16():
    def collate(samples):
        x, y = default_collate(samples)
        return (x + 2).bfloat16(), y

    assert found(tracked(linear(), classes(), STEPS["copied"], rate=0.02, collate_fn=collate)) == PLANTED


@pytest.mark.parametrize("step", ["copied", "permuted", "rescaled"])
def test_a_collate_that_leaves_samples_out(step):
    x, y = classes().tensors
    left_out = {3, 50, 51, 90, 120}

    def collate(samples):
        return default_collate([(x, y) for x, y, index in samples if index not in left_out])

    findings = tracked(linear(), list(zip(x, y, range(128))), STEPS[step], collate_fn=collate).hardest(128)
    assert {finding.index for finding in findings[:4]} == PLANTED
    assert {finding.index for finding in findings} == set(range(128)) - left_out


def test_a_collate_that_flattens_is_held_to_the_values():
    x, y = classes(width=16).tensors
    dataset = TensorDataset(x.view(-1, 4, 4), y)

    def trained_with(change):
        def collate(samples):
            x, y = change(*default_collate(samples))
            return x.flatten(1), y

        return tracked(linear(16), dataset, rate=0.01, collate_fn=collate)

    assert found(trained_with(lambda x, y: (x.flip(0), y.flip(0)))) == PLANTED
    assert "nothing proves which sample" in refusal(trained_with(lambda x, y: (mixup(x), y)))


@pytest.mark.parametrize(("first", "second"), [(range(16), range(15, -1, -1)), (range(8), range(8, 16))])
def test_the_order_of_one_field_is_not_given_to_another(first, second):
    def collate(samples):
        x, y = default_collate(samples)
        return x[list(first)], x[list(second)], y[list(second)]

    step = lambda model, _, x, y: plain_step(model, x, y)  # noqa: E731
    assert "nothing proves which sample" in refusal(tracked(linear(), classes(), step, 1, collate_fn=collate))


def test_a_collate_that_packs_texts_is_not_ranked_and_the_model_is_not_blamed():
    step = lambda model, x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()  # noqa: E731
    collate = lambda samples: [torch.cat(column)[None] for column in zip(*samples)]  # noqa: E731
    handle = tracked(Tagger(lambda head, x: head(x)), tagged(), step, 1, collate_fn=collate)
    assert "for 128 rows, nothing proves which sample" in refusal(handle)


def test_an_output_that_the_guard_cannot_read():
    model = Tagger(lambda head, x: torch.distributions.Categorical(logits=head(x)))
    step = lambda model, x, y: (-model(x).log_prob(y.relu()).mean()).backward()  # noqa: E731
    assert "return dense tensors" in refusal(tracked(model, tagged(), step, 1, collate_fn=pad))


def test_an_output_that_no_backward_pass_has_reached():
    model = linear()
    handle = guard(model, track_samples=True)
    model(next(iter(SafeDataLoader(classes(), 16)))[0])
    assert "no backward pass" in refusal(handle)


def test_a_collate_that_sorts():
    step = lambda model, x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()  # noqa: E731
    collate = lambda samples: pad(sorted(samples, key=lambda sample: len(sample[0])))  # noqa: E731
    assert found(tracked(Tagger(lambda head, x: head(x)), tagged(), step, collate_fn=collate)) == PLANTED


@pytest.mark.parametrize("change", [torch.clone, lambda x: (x - 1) / 3], ids=["stacks", "rescales"])
def test_a_collate_of_images_with_blank_edges(change):
    x, y = classes(width=16).tensors
    dataset = TensorDataset(F.pad(x.view(-1, 4, 4), (1, 1, 1, 1)), y)

    def collate(samples):
        x, y = default_collate(samples)
        return change(x), y

    assert found(tracked(linear(36), dataset, collate_fn=collate, num_workers=1, rate=0.02)) == PLANTED


@pytest.mark.parametrize("sorts", [False, True])
def test_a_collate_that_makes_the_inputs_is_proven_only_by_the_order_of_its_labels(sorts):
    inputs, labels = classes().tensors

    def collate(samples):
        names, labels = zip(*(sorted(samples) if sorts else samples))
        return inputs[list(map(int, names))], torch.tensor(labels)

    handle = tracked(linear(), [(str(index), int(label)) for index, label in enumerate(labels)], collate_fn=collate)
    assert "nothing proves which sample" in refusal(handle) if sorts else found(handle) == PLANTED


def mixup(x):
    return 0.7 * x + 0.3 * x.roll(1, 0)


def cutmix_in_place(x):
    x[..., 12:18, 12:18] = x.roll(1, 0)[..., 12:18, 12:18]
    return x


@pytest.mark.parametrize("mix", [mixup, cutmix_in_place, lambda x: x.copy_(mixup(x))])
@pytest.mark.parametrize("where", ["loop", "collate"])
def test_mixed_rows_are_not_ranked(mix, where):
    def step(model, x, y):
        F.mse_loss(model(mix(x) if where == "loop" else x), y).backward()

    def collate(samples):
        x, y = default_collate(samples)
        return mix(x), y

    dataset = TensorDataset(images(), regression().tensors[1])  # each target is unique, and stays in its row
    handle = tracked(linear(400, 1), dataset, step, 1, 0.001, collate_fn=collate if where == "collate" else None)
    assert "only 0 of 128 training rows" in refusal(handle)


@pytest.mark.parametrize(("mixed_steps", "is_ranked"), [(3, True), (4, False)])
def test_nine_rows_in_ten_must_be_proven(mixed_steps, is_ranked):
    steps = iter(range(32))
    handle = tracked(
        linear(), classes(), lambda m, x, y: plain_step(m, mixup(x) if next(steps) < mixed_steps else x, y)
    )
    assert found(handle) == PLANTED if is_ranked else "9 in 10" in refusal(handle)


class Keyed(Dataset):
    def __init__(self, keys):
        self.samples = dict(zip(keys, classes()))

    def __getitem__(self, key):
        return self.samples[key]


@pytest.mark.parametrize("key_of", ["id-{}".format, lambda n: n + 10**12 * (n > 60), lambda n: (n, "a")])
def test_keys_that_are_no_indices(key_of):
    keys = list(map(key_of, range(128)))
    assert found(tracked(linear(), Keyed(keys), sampler=keys, shuffle=False)) == set(map(key_of, PLANTED))


def test_two_datasets_are_never_mixed():
    model = linear()
    handle = guard(model, track_samples=True)
    whole = classes()
    shifted = Subset(whole, range(2, 128))
    for dataset in (whole, shifted, whole, shifted):
        fit(model, SafeDataLoader(dataset, 16, shuffle=True), epochs=2)
    assert found(handle, dataset=shifted) == {index - 2 for index in PLANTED}
    assert "of TensorDataset" in handle.hardest(1, dataset=shifted)[0].inner
    with pytest.warns(SafeLoaderWarning, match="2 datasets"):
        assert found(handle) == PLANTED
    assert "has not trained on this" in refusal(handle, dataset=classes())


def test_a_list_keeps_its_scores_under_a_new_loader_and_an_earlier_dataset_is_let_go():
    model = linear()
    handle = guard(model, track_samples=True)
    earlier = classes()
    fit(model, SafeDataLoader(earlier, 16, shuffle=True), epochs=1)
    earlier = weakref.ref(earlier)
    samples = list(classes())
    for _ in range(3):
        fit(model, SafeDataLoader(samples, 16, shuffle=True), epochs=1)
    gc.collect()
    assert handle.hardest(1, dataset=samples)[0].seen == 3 and earlier() is None


class Files(Dataset):
    def __init__(self, folder):
        self.folder = folder
        inputs, self.labels = classes().tensors
        for index, x in enumerate(inputs):
            (folder / f"{index}.bin").write_bytes(x.numpy().tobytes())

    def __len__(self):
        return 128

    def __getitem__(self, index):
        if index == 9:
            raise OSError("unreadable")
        data = bytearray((self.folder / f"{index}.bin").read_bytes())
        return torch.frombuffer(data, dtype=torch.float32), self.labels[index]


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
@pytest.mark.parametrize("on_error", ["drop", "replace"])
def test_files_that_were_opened_beside_a_sample_that_is_left_out(on_error, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_WITH_FILES", 16)
    findings = tracked(linear(), Files(tmp_path), on_error=on_error).hardest(128)
    assert {each.index: each.file for each in findings[:4]} == {n: str(tmp_path / f"{n}.bin") for n in PLANTED}
    assert len(findings) == 127


class Stream(IterableDataset):
    def __iter__(self):
        return iter(classes())


def test_a_stream_is_ranked_by_position_and_bounded(monkeypatch):
    monkeypatch.setattr(tables, "MOST_OF_A_STREAM", 8)
    findings = tracked(linear(), Stream(), shuffle=False).hardest(100)
    assert len(findings) == 8
    assert {(each.index, each.position, each.epoch) for each in findings[:4]} == {(None, n, 3) for n in PLANTED}


def test_each_empty_list_has_its_reason():
    assert "track_samples=True" in refusal(guard(linear()))
    assert 'mode is "off"' in refusal(guard(linear(), mode="off", track_samples=True))
    assert "no training step" in refusal(guard(linear(), track_samples=True))
    assert "no weights" in refusal(guard(nn.MSELoss(), track_samples=True))
    assert "model.train()" in refusal(tracked(linear().eval(), classes(), epochs=1))
    model = linear()
    handle = guard(model, batch_size=16, track_samples=True)
    fit(model, [(torch.randn(16, 12), torch.arange(16) % 4)])
    assert "no batch of a SafeDataLoader" in refusal(handle)
    assert "load with SafeDataLoader or wrap(loader)" in refusal(handle)


def test_bad_arguments():
    with pytest.raises(ValueError, match="track_samples must be True or False"):
        guard(linear(), track_samples="yes")
    for n in (-1, 2.5, "3", True, None):
        with pytest.raises(ValueError, match="n is the number of samples"):
            guard(linear(), track_samples=True).hardest(n)
