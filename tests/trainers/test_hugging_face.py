import gzip
import json

import accelerate
import datasets
import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader

from examples import Made, Numbers, Stream, error_of, numbers_in, warned
from safeloader import SafeDataLoader, SampleError, exclude, safe_collate, scan, wrap


def test_prepare_keeps_the_checks(workers):
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(SampleError) as caught:
        list(accelerator.prepare(SafeDataLoader(Numbers(odd=[9]), 4, num_workers=workers)))
    assert caught.value.index == 9
    loader = SafeDataLoader(Numbers(12, unreadable=range(4)), 4, num_workers=workers, on_error="drop")
    with warned():
        assert len(list(accelerator.prepare(loader))) == 3
    assert [finding.index for finding in loader.findings] == [0, 1, 2, 3]


@pytest.mark.parametrize("prepared", [False, True])
def test_indices_are_not_stale_while_accelerate_resumes(prepared):
    loader = SafeDataLoader(Numbers(12), 4)
    loader = wrap(accelerate.Accelerator(cpu=True).prepare(loader)) if prepared else loader
    assert [loader.indices for _ in loader][-1] == [8, 9, 10, 11]
    assert [loader.indices for _ in accelerate.skip_first_batches(loader, 1)] == [None, None]
    assert [loader.indices[0] for _ in loader] == [0, 4, 8]


def test_indices_follow_a_copy_that_is_wrapped():
    loader = SafeDataLoader(Numbers(12), 4)
    list(loader)
    prepared = wrap(accelerate.Accelerator(cpu=True).prepare(loader))
    assert [loader.indices[0] for _ in prepared] == [0, 4, 8]
    assert [prepared.indices[0] for _ in wrap(accelerate.skip_first_batches(prepared, 1))] == [4, 8]


def test_a_persistent_copy_leaves_no_stale_indices_and_shares_the_count_of_epochs():
    loader = SafeDataLoader(Numbers(12, nan=[9]), 4, num_workers=1, persistent_workers=True)
    resumed = accelerate.skip_first_batches(loader, 1)
    with warned():
        list(resumed), list(loader)
        assert [loader.indices for _ in resumed] == [None, None]
    assert [(finding.epoch, finding.batch) for finding in loader.findings] == [(0, 2), (1, 2), (2, 2)]


def test_wrap_after_prepare_adds_indices_and_dead_workers(workers):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = wrap(accelerator.prepare(DataLoader(Numbers(12, odd=[5]), 4, num_workers=workers)), on_error="drop")
    with warned():
        assert [(loader.indices, *numbers_in([batch])) for batch in loader] == [
            (indices, indices) for indices in ([0, 1, 2, 3], [4, 6, 7], [8, 9, 10, 11])
        ]
    assert loader.findings[0].index == 5
    with pytest.raises(SampleError, match="sample 9 was loading"):
        list(wrap(accelerator.prepare(SafeDataLoader(Numbers(crash=[9]), 4, num_workers=1))))


@pytest.mark.parametrize("policy", ["raise", "replace"])
def test_the_trainer_with_a_padding_collator(policy, tmp_path, workers):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    padding = transformers.DataCollatorWithPadding(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    )
    rows = [{"input_ids": [1] * (2 + i % 5), "label": 7 if i == 11 else i % 2, "text": "unused"} for i in range(16)]
    collate = safe_collate(padding, schema={"input_ids": "int[T]", "label": "int[] in 0..1"}, on_error=policy)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=2, **sizes))
    settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "num_train_epochs": 1, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, dataloader_num_workers=workers, **settings
    )
    trainer = transformers.Trainer(model, arguments, collate, datasets.Dataset.from_list(rows))
    if policy == "raise":
        with pytest.raises(SampleError, match="sample 11 has the value 7"):
            trainer.train()
    else:
        with warned():
            assert trainer.train().global_step == 4
    assert [finding.index for finding in collate.findings] == [11]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, labels=None):
        return {"loss": (self.weight * input_ids).mean(), "logits": input_ids.float()}


def rows(bad=None, unreadable=None):
    def row(index):
        return {"input_ids": [77 if index == bad else 1 // (index != unreadable)] * 3, "labels": 0, "unused": None}

    return Made(40, row)


def trainer_for(collate, train, folder, validation=None, **settings):
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=4, **{**quiet, **settings})
    return transformers.Trainer(Net(), arguments, collate, train, validation)


def checked(**options):
    return safe_collate(transformers.default_data_collator, schema={"input_ids": "int[T] in 0..49"}, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_the_trainer_keeps_index_file_and_policy_for_any_dataset(stream, tmp_path, workers):
    collate = checked(on_error="replace", source=lambda i: f"train.jsonl:{i + 1}")
    dataset = Stream(rows(bad=26)) if stream else rows(bad=26, unreadable=9)
    with warned():
        trainer_for(collate, dataset, tmp_path, max_steps=10, dataloader_num_workers=min(workers, 1)).train()
    named = sorted((each.position, each.index, each.file) for each in collate.findings)
    assert named == ([(26, None, None)] if stream else [(None, 9, "train.jsonl:10"), (None, 26, "train.jsonl:27")])


@pytest.mark.parametrize("table", [False, True])
def test_epoch_and_batch_are_right_beside_evaluation_and_after_a_resume(table, tmp_path):
    def run(**options):
        train, validation = rows(bad=26), rows()
        if table:
            train, validation = (
                datasets.Dataset.from_list([each[i] for i in range(40)]) for each in (train, validation)
            )
        collate = checked(on_error="replace")
        settings = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 11}
        with warned():
            trainer_for(collate, train, tmp_path, validation, num_train_epochs=3, **settings).train(**options)
        return [(finding.epoch, finding.batch) for finding in collate.findings]

    whole = run()
    assert [epoch for epoch, _ in whole] == [0, 1, 2]
    assert run(resume_from_checkpoint=str(tmp_path / "checkpoint-11")) == [place for place in whole if place >= (1, 1)]


def table_with_a_bad_row():
    columns = {"id": [f"doc{i}" for i in range(40)], "input_ids": [[77 if i == 26 else i] * 3 for i in range(40)]}
    return datasets.Dataset.from_dict(columns)


def scanned(table):
    return scan(table, schema={"input_ids": "int[T] in 0..49"}, num_workers=0, progress=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        lambda table: table.shuffle(seed=1),
        lambda table: table.select([39, 26, 3]),
        lambda table: table.train_test_split(0.1, seed=0)["train"].remove_columns("id"),
        lambda table: torch.utils.data.Subset(table.shuffle(seed=2), range(40)),
    ],
)
def test_exclude_follows_a_shuffle_select_or_split(change, tmp_path):
    scanned(table := table_with_a_bad_row()).save(tmp_path / "report.json")
    changed = change(table)
    firsts = [changed[place]["input_ids"][0] for place in range(len(changed))]
    kept = exclude(changed, tmp_path / "report.json")
    assert 77 in firsts
    assert [kept[place]["input_ids"][0] for place in range(len(kept))] == [first for first in firsts if first != 77]


def test_exclude_refuses_an_order_that_it_cannot_follow():
    table = table_with_a_bad_row()
    for source, other in (
        (table, table.shuffle(seed=1).flatten_indices()),
        (table.shuffle(seed=1), table.shuffle(seed=2)),
    ):
        with pytest.raises(ValueError, match="another order"):
            exclude(other, scanned(source))


def test_exclude_refuses_a_shuffle_inside_another_dataset():
    def inside(table):
        return torch.utils.data.ConcatDataset([table])

    table = table_with_a_bad_row()
    assert len(exclude(inside(table), scanned(inside(table)))) == 39
    with pytest.raises(ValueError, match="another order"):
        exclude(inside(table.shuffle(seed=1)), scanned(inside(table)))


def test_a_bad_row_is_quoted():
    table = table_with_a_bad_row().shuffle(seed=1).with_format("torch", columns=["input_ids"])
    assert scanned(table).findings[0].details == ("the row has id='doc26'",)


@pytest.mark.parametrize("fault", ["truncated", "value"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_streams_shard_is_named_if_reading_it_fails(fault, shuffled, tmp_path):
    shards = [tmp_path / f"shard{number}.jsonl.gz" for number in range(4)]
    for number, shard in enumerate(shards):
        lines = (json.dumps({"id": 77 if (number, row) == (2, 0) else row}) + "\n" for row in range(40))
        data = gzip.compress("".join(lines).encode())
        shard.write_bytes(data[:80] if (number, fault) == (2, "truncated") else data)
    stream = datasets.load_dataset(
        "json", data_files=list(map(str, shards)), split="train", streaming=True, cache_dir=str(tmp_path)
    )
    stream = stream.shuffle(seed=0, buffer_size=30) if shuffled else stream
    error = error_of(stream, schema={"id": "int[] in 0..49"})
    assert error.file == (str(shards[2]) if fault == "truncated" else None)
