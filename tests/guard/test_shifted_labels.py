"""`labels-shifted` is said of the causal models of transformers that shift their labels, and of no other model."""

import warnings

import pytest
import torch
from torch import nn

import safeloader
from safeloader._guard import compat

transformers = pytest.importorskip("transformers")


def llama(cls=None):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    return (cls or transformers.LlamaForCausalLM)(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))


def bart_decoder():
    config = transformers.BartConfig(
        vocab_size=50, d_model=16, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=16
    )
    return transformers.BartForCausalLM(config)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        return self.model(input_ids, labels=labels)


class Tuner(Wrapper):
    __module__ = "peft.tuners.tuners_utils"

    def forward(self, *arguments, **options):
        return self.model.forward(*arguments, **options)


class Renamed(transformers.LlamaForCausalLM):
    pass


class WithItsOwnLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        output = super().forward(input_ids)
        output.loss = nn.functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten())
        return output


def shifted(block):
    return {"input_ids": block[:, :-1], "labels": block[:, 1:].contiguous()}


def findings_of(model, batch_of=shifted, shape=(4, 12), steps=3, **options):
    with safeloader.guard(model, **options) as guard, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(steps):
            model(**batch_of(torch.randint(3, 50, shape))).loss.backward()
    return guard.findings


@pytest.mark.parametrize(
    "make", [llama, gpt2, lambda: Wrapper(llama()), lambda: Tuner(llama()), lambda: llama(Renamed)]
)
def test_labels_that_come_shifted_are_reported_once(make):
    (finding,) = findings_of(make(), batch_size=4)
    assert (finding.check, finding.level) == ("labels-shifted", "warning")
    assert "shifts them again" in finding.problem


def test_short_answers_add_up_over_the_first_steps():
    def answers(block):
        batch = shifted(block)
        batch["labels"] = batch["labels"].index_fill(1, torch.arange(8), -100)
        return batch

    findings = findings_of(llama(), answers, shape=(1, 12), steps=8, batch_size=1)
    assert [each.check for each in findings] == ["labels-shifted"]


@pytest.mark.parametrize("make", [bart_decoder, lambda: llama(WithItsOwnLoss)])
def test_a_model_that_does_not_shift_may_take_shifted_labels(make):
    assert findings_of(make()) == []


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda block: {"input_ids": block, "labels": block},
        lambda block: {"input_ids": block * 0, "labels": block * 0},
        lambda block: {**shifted(block), "shift_labels": block[:, 1:].contiguous()},
    ],
    ids=["a copy", "one token over and over", "shift_labels"],
)
def test_right_labels_are_quiet(batch_of):
    assert findings_of(llama(), batch_of) == []


def test_labels_on_a_device_are_read_only_once_their_copy_has_arrived(monkeypatch):
    arrived = []
    monkeypatch.setattr(compat, "is_asynchronous", lambda tensor: tensor.dtype is torch.int64)
    monkeypatch.setattr(compat, "send_to_cpu", lambda tensor: (tensor.clone(), lambda: bool(arrived)))
    model = llama()
    batch = shifted(torch.randint(3, 50, (4, 12)))
    with safeloader.guard(model) as guard:
        model(**batch)
        assert guard.findings == []
        arrived.append(True)
        with pytest.warns(safeloader.SafeLoaderWarning, match="shifted twice"):
            model(**batch)


def test_ignore_and_enforce():
    assert findings_of(llama(), ignore="labels-shifted") == []
    with pytest.raises(safeloader.SafeLoaderError, match="shifted twice"):
        findings_of(llama(), enforce="labels-shifted")
