"""The `tokens` warnings on a collated batch, and the right pipelines that resemble each fault."""

import functools
import random
import warnings

import pytest
import torch

import safeloader
from safeloader import SafeDataLoader, kinds

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

UNK, BOS, EOS, PAD, MASK, TURN, NEWLINE = range(7)
WORDS = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", "<|end|>", "\n"] + [f"w{number}" for number in range(200)]
END, PADDING, START, UNKNOWN = "(eos)", "padding is a target", "(bos)", "mostly the unknown"


def tokenizer_with(pad="<pad>", **options):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>", "pad_token": pad}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{**names, **options})


def texts(start=(BOS,), end=(EOS,), count=24):
    rng = random.Random(0)
    return [[*start, *rng.choices(range(7, len(WORDS)), k=rng.randint(5, 20)), *end] for _ in range(count)]


def rows(ids, labels=None):
    if labels is None:
        return [{"input_ids": each} for each in ids]
    return [{"input_ids": each, "labels": labels(each)} for each in ids]


def answer_only(ids):
    return [-100] * 4 + ids[4:]


def causal(tokenizer):
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def by_hand(samples, tokenizer=None, pad=PAD, hide="mask", left=False, mask=True, shift=False):
    width = max(map(len, samples))
    ids = torch.full((len(samples), width), pad)
    attended = torch.zeros_like(ids)
    for number, sample in enumerate(samples):
        place = slice(width - len(sample), None) if left else slice(len(sample))
        ids[number, place] = torch.tensor(sample)
        attended[number, place] = 1
    hidden = {"mask": attended == 0, "id": ids == pad, "nothing": ids < 0}[hide]
    labels = ids.masked_fill(hidden, -100)
    if shift:
        ids, attended, labels = ids[:, :-1], attended[:, :-1], labels[:, 1:]
    return {"input_ids": ids, "labels": labels, **({"attention_mask": attended} if mask else {})}


def own(with_tokenizer=True, **options):
    if with_tokenizer:
        options["tokenizer"] = tokenizer_with(WORDS[options.get("pad", PAD)])
    return functools.partial(by_hand, **options)


def blocks(ids, width=32):
    stream = [token for each in ids for token in each]
    return [stream[start : start + width] for start in range(0, len(stream), width)]


def findings_of(data, collate, batch_size=4, **options):
    loader = SafeDataLoader(data, batch_size, collate_fn=collate, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        list(loader)
    return loader.findings


FAULTS = {
    "pad is eos": (END, lambda: (rows(texts()), causal(tokenizer_with("</s>")))),
    "pad is eos, left": (END, lambda: (rows(texts()), causal(tokenizer_with("</s>", padding_side="left")))),
    "pad is eos, packed": (END, lambda: (rows(blocks(texts())), causal(tokenizer_with("</s>")))),
    "pad is eos, no mask": (END, lambda: (texts(), own(pad=EOS, hide="id", mask=False))),
    "pad is eos, shifted": (END, lambda: (texts(), own(pad=EOS, hide="id", shift=True))),
    "eos not added": (END, lambda: (rows(texts(end=())), causal(tokenizer_with()))),
    "labels are the ids": (PADDING, lambda: (texts(), own(hide="nothing"))),
    "labels are the ids, left": (PADDING, lambda: (texts(), own(hide="nothing", left=True))),
    "labels are the ids, no mask": (PADDING, lambda: (texts(), own(hide="nothing", mask=False))),
    "labels are the ids, pad is eos": (PADDING, lambda: (texts(), own(hide="nothing", pad=EOS))),
    "labels are the ids, no tokenizer": (PADDING, lambda: (texts(), own(False, hide="nothing"))),
    "pad is eos, no tokenizer": (END, lambda: (texts(), own(False, pad=EOS, hide="id"))),
    "bos twice": (START, lambda: (rows(texts(start=(BOS, BOS))), causal(tokenizer_with()))),
    "bos twice, left": (START, lambda: (texts(start=(BOS, BOS)), own(left=True))),
    "unknown": (UNKNOWN, lambda: (texts(start=[BOS] + [UNK] * 25), own())),
    "past the vocabulary": ("past the vocabulary", lambda: (texts(start=(BOS, 500)), own())),
}


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_warning_that_names_no_sample(name, batch_size):
    words, make = FAULTS[name]
    (finding,) = findings_of(*make(), batch_size)
    assert (finding.check, finding.level, finding.index) == ("tokens", "warning", None)
    assert words in finding.problem


def seq2seq(tokenizer):
    return transformers.DataCollatorForSeq2Seq(tokenizer)


RIGHT = {
    "causal": lambda: (rows(texts()), causal(tokenizer_with())),
    "pad is eos": lambda: (texts(), own(pad=EOS)),
    "pad is eos, left": lambda: (texts(), own(pad=EOS, left=True)),
    "pad is eos, no mask": lambda: (texts(), own(pad=EOS, mask=False)),
    "pad is eos, no tokenizer": lambda: (texts(), own(False, pad=EOS)),
    "pad is bos, left, no mask": lambda: (texts(), own(pad=BOS, left=True, mask=False)),
    "pad is unk": lambda: ([*texts(), *texts(start=[9] * 80, count=3)], own(pad=UNK, mask=False)),
    "shifted": lambda: (texts(), own(shift=True)),
    "shifted, for a loss that ignores the pad": lambda: (texts(), own(shift=True, hide="nothing")),
    "blocks": lambda: (rows(blocks(texts())), causal(tokenizer_with())),
    "blocks with no eos": lambda: (rows(blocks(texts(end=(), count=60))), causal(tokenizer_with("</s>"))),
    "truncated": lambda: (rows([each[:6] for each in texts()]), causal(tokenizer_with("</s>"))),
    "mostly truncated": lambda: (rows([each[:8] for each in texts()]), causal(tokenizer_with())),
    "padding-free": lambda: (rows(texts()), transformers.DataCollatorWithFlattening()),
    "masked": lambda: (rows(texts()), transformers.DataCollatorForLanguageModeling(tokenizer_with())),
    "answer only": lambda: (rows(texts(), answer_only), seq2seq(tokenizer_with("</s>"))),
    "one token as the answer": lambda: (
        rows(texts(end=()), lambda ids: [-100] * (len(ids) - 1) + ids[-1:]),
        seq2seq(tokenizer_with()),
    ),
    "a turn's own end": lambda: (rows(texts(end=(TURN, NEWLINE)), answer_only), seq2seq(tokenizer_with())),
    "a turn's own end, then eos": lambda: (texts(end=(TURN, EOS)), own(pad=EOS, hide="id")),
    "a turn's own end, no tokenizer": lambda: (texts(end=(TURN, EOS)), own(False, pad=EOS, hide="id")),
    "translation": lambda: (rows(texts(), lambda ids: ids[:3:-1]), seq2seq(tokenizer_with())),
    "translation of equal length": lambda: (rows(texts(), lambda ids: ids[::-1]), seq2seq(tokenizer_with())),
    "one label": lambda: (
        rows(texts(), lambda ids: ids[1] % 3),
        transformers.DataCollatorWithPadding(tokenizer_with()),
    ),
    "token classes": lambda: (
        rows(texts(), lambda ids: [token % 5 for token in ids]),
        transformers.DataCollatorForTokenClassification(tokenizer_with()),
    ),
    "a few unknown": lambda: (texts(start=(BOS, UNK, UNK)), own()),
}


@pytest.mark.parametrize("batch_size", [1, 2, 8])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pipeline_is_quiet(name, batch_size):
    assert findings_of(*RIGHT[name](), batch_size) == []


def test_the_message_names_the_token_and_the_cause():
    (finding,) = findings_of(rows(texts()), causal(tokenizer_with("</s>")), batch_size=1)
    assert finding.field == "batch['labels']"
    assert "'</s>' is never a target" in finding.problem
    assert "it is also the padding token" in finding.help[0]


def test_samples_that_are_padded_already_need_no_collate():
    batch = by_hand(texts(), hide="nothing")
    data = [{key: value[number] for key, value in batch.items()} for number in range(24)]
    (finding,) = findings_of(data, None)
    assert PADDING in finding.problem


def test_a_loader_looks_at_its_first_samples_and_a_scan_at_all():
    data = texts(count=300) + texts(start=(BOS, 500), count=4)
    assert findings_of(data, own()) == []
    report = safeloader.scan(SafeDataLoader(data, 4, collate_fn=own()), num_workers=0)
    assert ["past the vocabulary" in each.problem for each in report.findings if each.check == "tokens"] == [True]


def test_ignore_and_enforce():
    assert findings_of(texts(), own(hide="nothing"), ignore="tokens") == []
    with pytest.raises(safeloader.SafeLoaderError, match=PADDING):
        findings_of(texts(), own(hide="nothing"), enforce="tokens")


def test_a_declared_tokenizer_serves_a_collate_that_holds_none():
    data = texts(start=(BOS, BOS))
    assert findings_of(data, own(False)) == []
    (finding,) = findings_of(data, own(False), schema=kinds.Tokens(tokenizer_with()))
    assert START in finding.problem


def test_a_declared_pair_of_ids_and_labels_needs_no_names():
    batch = by_hand(texts(), hide="nothing")
    tokens = kinds.Tokens(tokenizer_with())
    (finding,) = findings_of(list(zip(batch["input_ids"], batch["labels"])), None, schema=(tokens, tokens))
    assert (finding.field, PADDING in finding.problem) == ("batch[1]", True)


@pytest.mark.parametrize("library", ["transformers", "tokenizers"])
def test_an_id_past_the_vocabulary_is_an_error_of_its_sample_and_added_tokens_count(library):
    tokenizer = tokenizer_with()
    tokenizer.add_tokens(["added"])
    tokens = kinds.Tokens(tokenizer if library == "transformers" else tokenizer.backend_tokenizer)
    data = rows(texts(start=(BOS, len(WORDS)), count=400), answer_only)
    schema = {"input_ids": tokens, "labels": tokens}
    assert findings_of(data, seq2seq(tokenizer), schema=schema) == []
    data[390]["input_ids"][2] = len(WORDS) + 1
    with pytest.raises(safeloader.SampleError, match="sample 390 has the value 208"):
        findings_of(data, seq2seq(tokenizer), schema=schema)


def test_only_labels_may_hold_the_ignored_id():
    tokens = kinds.Tokens(tokenizer_with())
    assert [problem.text for problem in tokens.warnings(kinds.Field(("labels",), {("labels",): [-100, 9]}, {}))] == []
    (problem,) = tokens.warnings(kinds.Field(("input_ids",), {("input_ids",): [-100, 9]}, {}))
    assert "only labels may hold" in problem.text


def test_a_shape_narrows_the_ids_and_a_name_is_no_tokenizer():
    schema = safeloader.Schema(kinds.Tokens(tokenizer_with(), "int[L] in 5..999"))
    assert [len(schema.check([first, 9])) for first in (5, 4, 300, -100)] == [0, 1, 1, 1]
    with pytest.raises(TypeError, match=r"takes a tokenizer .* not 'gpt2'"):
        kinds.Tokens("gpt2")


@pytest.mark.parametrize("scans", [False, True])
def test_each_warning_is_given_once_over_workers_and_epochs(scans):
    data = texts(start=[BOS, BOS] + [UNK] * 25, count=300)
    loader = SafeDataLoader(data, 4, collate_fn=own(), num_workers=2)
    if scans:
        findings = safeloader.scan(loader, num_workers=2).findings
    else:
        with pytest.warns(safeloader.SafeLoaderWarning):
            assert len([*loader, *loader]) == 150
        findings = loader.findings
    assert sorted(START in each.problem for each in findings if each.check == "tokens") == [False, True]


def tokenizing(samples, tokenizer, add=0):
    lines = [sample if isinstance(sample, str) else sample["text"] for sample in samples]
    batch = tokenizer(lines, padding=True, return_tensors="pt")
    batch["input_ids"] += add * ("w7" in lines)
    return batch


@pytest.mark.parametrize("as_sample", [str, lambda text: {"text": text}], ids=["texts", "dicts"])
def test_a_declared_field_that_the_collate_makes_is_checked_in_every_batch(as_sample):
    tokenizer = tokenizer_with()
    data = [as_sample(text) for text in ["w1 w2 w3"] * 400 + ["w7"]]
    schema = {"input_ids": kinds.Tokens(tokenizer, "int[L]")}
    assert findings_of(data, functools.partial(tokenizing, tokenizer=tokenizer), schema=schema) == []
    with pytest.raises(safeloader.SafeLoaderError, match="tokenizing has the value 514, outside the tokenizer's ids"):
        findings_of(data, functools.partial(tokenizing, tokenizer=tokenizer, add=500), schema=schema)


@pytest.mark.parametrize(
    ("key", "shape", "words"),
    [("lables", None, "neither the samples nor their batch"), ("labels", "[512]", "do not fit")],
)
def test_a_declared_field_that_the_collate_does_not_make_so_is_an_error(key, shape, words):
    tokenizer = tokenizer_with()
    with pytest.raises(safeloader.SafeLoaderError, match=words):
        findings_of(rows(texts()), causal(tokenizer), schema={key: kinds.Tokens(tokenizer, shape)})


def test_a_lone_kind_describes_the_first_field_of_a_tuple_only_if_that_has_rows():
    tokens = kinds.Tokens(tokenizer_with())
    (finding,) = findings_of(texts(), lambda samples: tuple(by_hand(samples, hide="nothing").values()), schema=tokens)
    assert PADDING in finding.problem
    classes_first = lambda samples: (torch.full((len(samples),), UNK), by_hand(samples)["input_ids"])  # noqa: E731
    assert findings_of(texts(count=60), classes_first, schema=tokens) == []


def test_an_end_token_that_the_texts_lack_is_to_be_added_first():
    (finding,) = findings_of(texts(end=()), own(pad=EOS))
    assert "see that each text ends with" in finding.help[0]


def test_padding_in_the_labels_names_the_loss_that_would_ignore_it():
    (finding,) = findings_of(texts(), own(hide="nothing"))
    assert f"unless your loss has ignore_index={PAD}" in finding.help[0]
