"""Trainers fetch ahead of the model, and copy its inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import warned
from safeloader import SafeDataLoader, explain, guard, safe_collate

ODD = 45


def samples(token):
    ids = torch.randint(1, 50, (96, 7))
    ids[ODD] = torch.where(torch.arange(7) == 3, token, ids[ODD]) if token else 0
    return [{"input_ids": row, "labels": number % 4} for number, row in enumerate(ids)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50, 8), nn.Linear(8, 4)

    def forward(self, input_ids, labels):
        words = input_ids[..., None] != 0
        logits = self.head((self.tokens(input_ids) * words).sum(1) / words.sum(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def with_lightning(data, folder):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model()

        def training_step(self, batch, number):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    guard(module := Module())
    trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu", accumulate_grad_batches=3)
    trainer.fit(module, SafeDataLoader(data, 8, shuffle=True))


def with_accelerate(data, folder):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    guard(model := Model())
    model, loader = accelerator.prepare(model, SafeDataLoader(data, 8, shuffle=True))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])


def with_the_trainer(data, folder):
    transformers = pytest.importorskip("transformers")
    guard(model := Model())
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=1, gradient_accumulation_steps=4, report_to="none", use_cpu=True, save_strategy="no"
    )
    collate = safe_collate(transformers.default_data_collator)
    transformers.Trainer(model, arguments, train_dataset=data, data_collator=collate).train()


TRAINERS = pytest.mark.parametrize("train", [with_lightning, with_accelerate, with_the_trainer])


@TRAINERS
def test_a_token_past_the_table(train, tmp_path):
    with pytest.raises(IndexError) as caught:
        train(samples(50), tmp_path)
    assert explain(caught.value).index == ODD


@TRAINERS
def test_an_empty_text(train, tmp_path):
    with warned() as findings:
        train(samples(0), tmp_path)
    assert [(finding.check, finding.index) for finding in findings] == [("non-finite-step", ODD)]
