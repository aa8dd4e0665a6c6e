"""`hardest` under trainers, which fetch ahead, copy the inputs, accumulate gradients and wrap the model."""

import json
import pathlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import torchrun
from safeloader import SafeDataLoader, guard, safe_collate

PLANTED = {5, 37, 70}


def texts():
    """Texts that begin alike, of 4 to 20 tokens. Those of a class share their words, apart from the planted ones."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for index in range(96):
        words = torch.randint(10, 20, (2 + index % 17,), generator=generator) + 10 * (index % 2)
        ids = [1, 2, *words.tolist()]
        samples.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": (index + (index in PLANTED)) % 2})
    return samples


def pad(samples):
    padded = nn.utils.rnn.pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)
    return padded, torch.tensor([sample["labels"] for sample in samples])


def bag():
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(30, 8, padding_idx=0), nn.Linear(8, 2))


def hardest(handle):
    return {(finding.index, finding.seen) for finding in handle.hardest(len(PLANTED))}


def test_lightning_whose_forward_is_never_called():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = bag()
            self.criterion = nn.CrossEntropyLoss()

        def training_step(self, batch, number):
            return self.criterion(self.head(self.body(batch[0]).tanh()), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    handle = guard(module := Module(), track_samples=True, ignore="split-overlap")
    trainer = lightning.Trainer(max_epochs=4, barebones=True, accelerator="cpu", accumulate_grad_batches=3)
    loaders = [SafeDataLoader(texts(), 8, shuffle=shuffle, collate_fn=pad) for shuffle in (True, False)]
    trainer.fit(module, *loaders)
    assert hardest(handle) == {(index, 4) for index in PLANTED}


def test_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    handle = guard(model := bag(), track_samples=True)
    loader = SafeDataLoader(texts(), 8, shuffle=True, collate_fn=pad)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05), loader)
    for _ in range(4):
        for tokens, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(tokens.clone()), labels))  # a copy, as to a GPU
                optimizer.step()
                optimizer.zero_grad()
    assert hardest(handle) == {(index, 4) for index in PLANTED}


def train_with_the_trainer(transformers, model, samples, collate, folder, **options):
    handle = guard(model, track_samples=True)
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=4, report_to="none", use_cpu=True, save_strategy="no", disable_tqdm=True, **options
    )
    transformers.Trainer(model, arguments, train_dataset=samples, data_collator=safe_collate(collate)).train()
    return handle


def tokenizer_of(transformers, **options):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(30)}, "w3")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", **options)


def test_the_trainer_with_a_classifier_and_its_padding_collator(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=30, **sizes))
    collate = transformers.DataCollatorWithPadding(tokenizer_of(transformers))
    options = {"learning_rate": 0.02, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    handle = train_with_the_trainer(transformers, model, texts(), collate, tmp_path, **options)
    assert hardest(handle) == {(index, 4) for index in PLANTED}


@pytest.mark.parametrize(("side", "batch_size"), [("right", 8), ("left", 8), ("right", 1)])
def test_the_trainer_with_a_language_model(side, batch_size, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    samples = [{"input_ids": [4 + (index + n) % 20 for n in range(6 + index % 13)]} for index in range(72)]
    for index in PLANTED:
        samples[index]["input_ids"] = torch.randint(4, 24, (6,)).tolist()
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer_of(transformers, padding_side=side), mlm=False)
    options = {"learning_rate": 0.03, "per_device_train_batch_size": batch_size}
    options["gradient_accumulation_steps"] = 8 // batch_size
    model = transformers.GPT2LMHeadModel(config)
    handle = train_with_the_trainer(transformers, model, samples, collate, tmp_path, **options)
    assert hardest(handle) == {(index, 4) for index in PLANTED}


def test_each_rank_answers_for_its_own_samples(tmp_path):
    result = torchrun(pathlib.Path(__file__).with_name("hardest_script.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    for rank, planted in enumerate([{10, 70}, {5, 37}]):
        findings = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {index for index, _ in findings[:2]} == planted
        assert sorted(findings) == [[index, rank] for index in range(rank, 96, 2)]
