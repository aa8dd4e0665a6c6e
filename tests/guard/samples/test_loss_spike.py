"""`loss-spike` in real training loops: the faults that it finds, and the healthy runs that resemble them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import safeloader
from examples import warned
from safeloader import SafeDataLoader, SafeLoaderError, guard

BAD = 645  # in batch 40 of 50


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def regression(size=800):
    inputs = torch.randn(size, 4)
    return inputs, inputs.sum(1, keepdim=True) + 0.3 * torch.randn(size, 1)


def with_a_bad_target(index=BAD, size=800):
    inputs, targets = regression(size)
    targets[index] = -9999
    return TensorDataset(inputs, targets)


class Run:
    """A guarded model that trains. `change` is given each batch, and `weight` the number of each step."""

    def __init__(self, loss=None, guards_loss=False, model=None, rate=0.02, **options):
        self.model = model or nn.Linear(4, 1)
        self.loss = loss or nn.MSELoss()
        self.handle = guard(self.model, **{"track_samples": True, **options})
        if guards_loss:
            guard(self.loss)
        self.optimizer = torch.optim.Adam(self.model.parameters(), rate)
        self.steps = 0

    def train(self, data, epochs=1, weight=lambda step: 1, change=lambda x, y: (x, y), batch_size=16, **options):
        loader = data if isinstance(data, SafeDataLoader) else SafeDataLoader(data, batch_size, **options)
        with warned() as findings:
            for _ in range(epochs):
                for batch in loader:
                    x, y = change(*batch)
                    self.optimizer.zero_grad()
                    (self.loss(self.model(x), y) * weight(self.steps)).backward()
                    self.optimizer.step()
                    self.steps += 1
        return [finding for finding in findings if finding.check == "loss-spike"]


@pytest.mark.parametrize(("guards_loss", "quantity"), [(True, "loss"), (False, "gradient at the model's output")])
def test_a_fill_value_names_its_sample_its_batch_and_the_quantity(guards_loss, quantity):
    run = Run(guards_loss=guards_loss)
    (finding,) = run.train(with_a_bad_target())
    assert (finding.index, finding.epoch, finding.batch, finding.level) == (BAD, 0, 40, "warning")
    assert finding.batch_indices == tuple(range(640, 656))
    assert str(finding).startswith(f"sample {BAD} makes the {quantity} spike to ")
    assert run.handle.findings == [finding]


def test_the_sample_comes_with_its_file(tmp_path):
    class Files(Dataset):
        def __len__(self):
            return 160

        def __getitem__(self, index):
            return np.load(tmp_path / f"{index}.npy"), np.zeros(1, "f4")

    for index in range(160):
        np.save(tmp_path / f"{index}.npy", torch.randn(8).numpy() * (1e4 if index == 141 else 1))
    (finding,) = Run(model=nn.Linear(8, 1)).train(Files(), batch_size=4)
    assert (finding.index, finding.file) == (141, str(tmp_path / "141.npy"))


def test_huber_shows_a_spike_only_in_the_loss_and_its_sample_by_its_values():
    assert Run(nn.HuberLoss()).train(with_a_bad_target()) == []
    (finding,) = Run(nn.HuberLoss(), guards_loss=True).train(with_a_bad_target())
    assert (finding.index, finding.field) == (BAD, "sample[1]")


def test_a_whole_batch_that_is_off_names_no_sample():
    inputs, targets = regression()
    targets[640:656] += 200
    (finding,) = Run().train(TensorDataset(inputs, targets))
    assert (finding.index, finding.batch, finding.batch_indices) == (None, 40, tuple(range(640, 656)))
    assert "no one sample stands out" in finding.details


def test_a_batch_of_garbage_tokens_is_a_spike_of_a_steady_loss():
    class Bigrams(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens).transpose(1, 2)

    tokens = (torch.randint(20, (1600, 1)) + torch.arange(33)) % 20
    tokens[1440:1456] = torch.randint(20, (16, 33))
    run = Run(nn.CrossEntropyLoss(), guards_loss=True, model=Bigrams(20, 20), rate=0.05)
    (finding,) = run.train(TensorDataset(tokens[:, :-1], tokens[:, 1:]))
    assert (finding.index, finding.batch) == (None, 90)


def test_a_loop_that_reorders_or_mixes_rows_never_gets_the_wrong_sample_named():
    (finding,) = Run().train(with_a_bad_target(), change=lambda x, y: (x.flip(0), y.flip(0)))
    assert finding.index in (BAD, None)
    assert finding.batch == 40
    mixed = Run().train(with_a_bad_target(), change=lambda x, y: (0.6 * x.flip(0) + 0.4 * x, y.flip(0)))
    assert [finding.index for finding in mixed if finding.index is not None] == []


def test_a_bad_sample_of_the_first_steps_is_found_in_a_later_epoch_and_said_once():
    (finding,) = Run().train(with_a_bad_target(index=5, size=160), epochs=8)
    assert finding.index == 5
    assert finding.epoch >= 3


def test_many_spikes_give_five_warnings_and_are_all_on_record():
    inputs, targets = regression(3200)
    bad = list(range(640, 3200, 320))
    targets[bad] = -9999
    run = Run()
    shown = run.train(TensorDataset(inputs, targets))
    assert [finding.index for finding in shown] == bad[:5]
    assert "further spikes are not shown" in str(shown[-1])
    assert [finding.index for finding in run.handle.findings] == bad


def test_a_run_that_diverges_blames_no_sample():
    run = Run()
    loader = SafeDataLoader(TensorDataset(*regression()), 16)
    assert run.train(loader) == []
    run.optimizer = torch.optim.SGD(run.model.parameters(), 3)
    findings = run.train(loader)
    assert [finding.index for finding in findings if finding.index is not None] == []


def test_enforce_raises_before_the_optimizer_steps():
    run = Run(enforce="loss-spike")
    with pytest.raises(SafeLoaderError) as caught:
        run.train(with_a_bad_target())
    assert (caught.value.finding.index, run.steps) == (BAD, 40)


@pytest.mark.parametrize("options", [{"ignore": "loss-spike"}, {"track_samples": False}])
def test_it_can_be_off(options):
    assert Run(**options).train(with_a_bad_target()) == []


def test_a_step_that_is_not_finite_is_no_spike():
    inputs, targets = regression()
    targets[BAD] = torch.inf
    run = Run()
    assert run.train(TensorDataset(inputs, targets)) == []
    assert "non-finite-step" in [finding.check for finding in run.handle.findings]


def test_exclude_keeps_the_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(log := tmp_path / "log.jsonl"))
    data = with_a_bad_target()
    assert Run().train(data)
    assert "loss-spike" in log.read_text()
    assert len(safeloader.exclude(data, log)) == len(data)


HEALTHY_WEIGHTS = {
    "a scaler that doubles and halves": lambda step: 2.0 ** (16 + step // 20 - 3 * (step // 70)),
    "a short last group of accumulated steps": lambda step: 1 if step % 50 == 49 else 1 / 49,
    "a new weight of the loss": lambda step: 100 if step > 70 else 1,
    "losses in turn": lambda step: 300 if step % 5 == 0 else 1,
}


@pytest.mark.parametrize("name", HEALTHY_WEIGHTS)
def test_what_the_loop_does_to_the_loss_is_no_spike(name):
    run = Run(rate=1e-4)
    inputs, targets = regression()
    loader = SafeDataLoader(TensorDataset(inputs, targets), 16)
    assert run.train(loader, epochs=2, weight=HEALTHY_WEIGHTS[name]) == []
    targets[BAD] = 1e9
    assert [finding.index for finding in run.train(loader, weight=HEALTHY_WEIGHTS[name])] == [BAD]


@pytest.mark.parametrize("guards_loss", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_a_converged_classifier_may_meet_a_sample_that_it_gets_wrong(batch_size, guards_loss):
    labels = torch.randint(2, (60 * batch_size + 1,))
    inputs = (labels[:, None] * 2 - 1) + 0.02 * torch.randn(len(labels), 4)
    labels[50 * batch_size] ^= 1
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = torch.tensor([[-1.0] * 4, [1.0] * 4])
    run = Run(nn.CrossEntropyLoss(), guards_loss, model, rate=1e-4)
    assert run.train(TensorDataset(inputs, labels), batch_size=batch_size) == []
    assert run.handle.hardest(1)[0].index == 50 * batch_size


def test_each_loader_has_its_own_level():
    inputs, targets = regression()
    run = Run(guards_loss=True)
    assert run.train(TensorDataset(inputs, targets)) == []
    targets = targets * 1e3
    targets[BAD] = 1e8
    assert [finding.index for finding in run.train(TensorDataset(inputs, targets))] == [BAD]


def test_a_loss_that_may_be_negative_is_judged_by_its_gradient():
    class Shifted(nn.MSELoss):
        def forward(self, output, target):
            return super().forward(output, target) - 3

    (finding,) = Run(Shifted(), guards_loss=True, rate=0.2).train(with_a_bad_target(1445, 1600))
    assert finding.index == 1445
    assert "gradient" in finding.problem
