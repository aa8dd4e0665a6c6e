import pytest
import torch
from torch.utils.data import DataLoader

import safeloader

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

WORDS = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", "the", "cat", "sat", "on", "mat", "<b>", "\x1b[2J", "猫"]
ID = {word: number for number, word in enumerate(WORDS)}


def word_tokenizer(pad_token="<pad>"):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ID, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=pad_token, **special)


def ids(text):
    return torch.tensor([ID.get(word, -100) for word in text.split()])


def shown(tokenizer=None, **fields):
    return str(safeloader.show([fields], tokenizer=tokenizer or word_tokenizer()))


def marked(text, signs):
    return f"    {text}\n    {signs}"


@pytest.mark.parametrize("pad_token", ["<pad>", "</s>"])
def test_an_end_token_that_is_never_a_target_shows(pad_token):
    tokenizer = word_tokenizer(pad_token)
    texts = ["<s> the cat </s>", "<s> the cat sat on the mat </s>"]
    rows = [dict(tokenizer(text, return_token_type_ids=False)) for text in texts]
    view = safeloader.show(
        DataLoader(rows, 2, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))
    )
    if pad_token == "<pad>":
        assert marked("<s> the cat </s> <pad> x4", "### ^^^ ^^^ #### ........") in str(view)
        assert "a target" not in str(view)
    else:
        assert marked("<s> the cat </s> </s> x4", "### ^^^ ^^^ **** .......") in str(view)
        assert "The end token </s> is never a target in the rows shown. It is also the padding token." in str(view)
        assert "is never a target" in view._repr_html_()
    assert "^ in the loss" in str(view)


def test_only_the_answer_is_marked():
    text = shown(input_ids=ids("<s> the cat sat </s>"), labels=ids("- - - sat </s>"))
    assert marked("<s> the cat sat </s>", "***         ^^^ ####") in text
    assert "5 tokens, 2 in the loss" in text


def test_a_masked_token_has_its_label_beside_it():
    text = shown(input_ids=ids("<s> the <mask> sat mat </s>"), labels=ids("- - cat - on -"))
    assert "<s> the <mask>->cat sat mat->on </s>" in text
    assert "a target" not in text


def test_a_row_that_masking_left_as_it_was_is_read_as_masked():
    labels = ids("- - cat -")
    rows = [{"input_ids": ids(text), "labels": labels} for text in ("<s> the <mask> </s>", "<s> the cat </s>")]
    text = str(safeloader.show(rows, tokenizer=word_tokenizer()))
    assert text.count("1 in the loss") == 2
    assert "a target" not in text


@pytest.mark.parametrize(
    ("second", "is_seen_to_end"), [("sat on mat", False), ("sat on", True), ("sat on <pad>", True)]
)
def test_a_missing_end_token_is_noticed_only_where_a_text_ends(second, is_seen_to_end):
    rows = [{"input_ids": ids(text), "labels": ids(text)} for text in ("the cat sat", second)]
    text = str(safeloader.show(rows, tokenizer=word_tokenizer()))
    assert "3 in the loss" in text
    assert ("never a target" in text) == is_seen_to_end


def test_shifted_labels_show():
    text = shown(input_ids=ids("<s> the cat"), labels=ids("the cat </s>"))
    assert "<s>->the the->cat cat-></s>" in text
    assert "The labels are shifted already" in text


@pytest.mark.parametrize("labels", ["on the mat </s> - - -", "on the mat </s> -"])
def test_the_labels_of_a_decoder_are_a_row_of_their_own(labels):
    text = shown(input_ids=ids("the cat sat </s> <pad>"), labels=ids(labels))
    assert marked("the cat sat </s> <pad>", "            ++++ .....") in text
    assert "    on the mat </s> -100" in text
    assert "4 in the loss" in text


def test_classes_are_not_read_as_tokens():
    assert "<s> the->0 cat->3 </s>" in shown(input_ids=ids("<s> the cat </s>"), labels=torch.tensor([-100, 0, 3, -100]))
    text = shown(input_ids=ids("<s> the cat </s>"), labels=torch.tensor(6))
    assert "int64[]  6" in text
    assert "in the loss" not in text


def test_padding_in_the_loss_and_a_row_without_targets_show():
    row = ids("the cat </s> <pad>")
    assert marked("the cat </s> <pad>", "^^^ ^^^ #### !!!!!") in shown(input_ids=row, labels=row)
    assert "No position counts in the loss" in shown(input_ids=row, labels=ids("- - - -"))


def test_a_long_row_keeps_both_ends_and_the_start_of_its_answer():
    row = ids("<s> " + "the cat " * 1000 + "mat " + "sat on " * 1000 + "</s>" + " <pad>" * 500)
    labels = row.clone()
    labels[:2001] = labels[-500:] = -100
    text = shown(input_ids=row, labels=labels)
    for words in ("<s> the cat", "more tokens, 0 in the loss", "mat", "</s>", "<pad> x500", "2,002 in the loss"):
        assert words in text
    assert len(text) < 3000


def test_ids_that_no_token_has_do_not_raise():
    assert "the <id 9999> -100 <id -7> cat" in shown(input_ids=torch.tensor([5, 9999, -100, -7, 6]))


def test_without_a_tokenizer_there_are_ids():
    text = str(safeloader.show([{"input_ids": ids("the cat sat"), "labels": ids("- cat sat")}]))
    assert marked("5 6 7", "  ^ ^") in text
    assert "tokenizer=tokenizer" in text


def test_a_name_is_no_tokenizer():
    with pytest.raises(TypeError, match="decode method"):
        safeloader.show([1], tokenizer="gpt2")


def test_tokens_stay_text_and_signs_stay_beneath_them():
    row = ids("<b> \x1b[2J 猫 cat")
    view = safeloader.show([{"input_ids": row, "labels": ids("- - - cat")}], tokenizer=word_tokenizer())
    assert marked("<b> \\x1b[2J 猫 cat", " " * 15 + "^^^") in str(view)
    assert "&lt;b&gt;" in view._repr_html_()


def byte_level():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=262, initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(["the cats sat"], trainer)
    return tokenizer


def word_piece():
    pieces = ["[UNK]", "the", "cat", "##s", "caf", "##é", "猫"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({piece: number for number, piece in enumerate(pieces)})
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    return tokenizer


def sentence_piece():
    pieces = ["<unk>", "▁the", "▁cat", "s", "▁caf", "é", "▁", "猫"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    return tokenizer


@pytest.mark.parametrize("make", [byte_level, word_piece, sentence_piece])
@pytest.mark.parametrize("of_transformers", [False, True])
def test_pieces_of_words_read_as_text(make, of_transformers):
    tokenizer = make()
    row = tokenizer.encode("the cats café 猫 the").ids
    if of_transformers:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    assert "    the cats café 猫 the" in shown(tokenizer, input_ids=row)
