import functools
import sys
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import safeloader
from safeloader._core.tokenizers import tokenizer_of
from safeloader._show.content import Normalization
from safeloader._show.loading import load


class Numbered(Dataset):
    def __init__(self, size=100, bad=()):
        self.size = size
        self.bad = bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("cannot read it")
        return torch.full((3, 4, 4), float(index)), index


class Counting(IterableDataset):
    def __iter__(self):
        yield from (torch.tensor([number]) for number in range(5))
        raise ValueError("the stream broke")


def titles(loaded):
    return [sample.title for sample in loaded.samples]


def indices(loaded):
    return [sample.index for sample in loaded.samples]


@pytest.fixture
def folder(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        image.new("RGB", (12, 10), "red").save(tmp_path / name / "0.png")
    return tmp_path


@pytest.mark.parametrize("make", [DataLoader, safeloader.SafeDataLoader])
def test_a_loader_shows_the_start_of_its_next_batch(make):
    loader = make(Numbered(), batch_size=32, shuffle=True)
    loaded = load(loader)
    assert indices(loaded) == next(iter(loader))[1][:8].tolist()
    assert loaded.title == "a batch from Numbered, with 8 of the loader's 32 samples"
    assert loaded.batch[0,].type.shape == (8, 3, 4, 4)
    assert [sample.fields[1,].item() for sample in loaded.samples] == indices(loaded)


def test_small_batches_are_collated_one_by_one():
    loaded = load(DataLoader([torch.zeros(size) for size in (1, 1, 2, 2)], batch_size=2))
    assert [sample.fields[()].shape for sample in loaded.samples] == [(1,), (1,), (2,), (2,)]
    assert loaded.title.startswith("2 batches")


def test_a_huge_dataset_is_not_shuffled():
    loaded = load(DataLoader(Numbered(10**12), batch_size=8, shuffle=True))
    assert len(set(indices(loaded))) == 8
    assert max(indices(loaded)) > 10**6


@pytest.mark.parametrize("given", [7, [7], torch.tensor(7), torch.tensor([7]), np.array([7]), slice(7, 8)])
def test_indices_come_in_any_form(given):
    assert titles(load(Numbered(), given)) == ["sample 7"]


def test_a_dataset_shows_a_spread_and_a_mapping_its_keys():
    assert indices(load(Numbered(), count=2)) == [0, 99]
    assert indices(load(Numbered(), count=1)) == [0]
    assert load({"ab": 1}, "ab").samples[0].fields == {(): 1}


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((3,), {}, "show takes"),
        ((iter([1]),), {}, "use it up"),
        (([Numbered()],), {}, "of several"),
        (({"image": 1},), {}, r"show\(\[sample\]\)"),
        (([1], []), {}, "empty"),
        (([1], [True]), {}, "True or False"),
        ((Counting(), -1), {}, "positions"),
        (([1],), {"count": 0}, "count is 0"),
    ],
)
def test_a_wrong_argument_is_named(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        load(*arguments, **options)


def test_a_failed_sample_stands_beside_the_others():
    loaded = load(DataLoader(Numbered(3, bad=[1]), batch_size=3))
    assert [sample.error for sample in loaded.samples] == [None, "OSError: cannot read it", None]
    assert loaded.samples[2].fields[1,] == 2


@pytest.mark.parametrize("odd", [torch.zeros(3), np.zeros(2)[::-1]])
def test_a_failed_collate_shows_the_samples_before_it(odd):
    loaded = load(DataLoader([odd, np.zeros(2)], batch_size=2))
    assert "default_collate failed" in loaded.notes[0]
    assert (loaded.root, indices(loaded)) == ("sample", [0, 1])


def test_odd_samples_do_not_raise():
    endless = []
    endless.append(endless)
    odd = [None, object(), endless, {}, "text", torch.eye(2).to_sparse(), torch.empty(2, device="meta"), range(9)]
    for data in (odd, DataLoader(odd, 8), DataLoader(odd, 8, collate_fn=list), DataLoader(odd, None)):
        assert len(load(data, steps=True).samples) == 8


@pytest.mark.parametrize("size", [2, 3, 4])
def test_rows_of_a_transposed_batch(size):
    samples = [(torch.rand(3, 5, 6), torch.rand(3, 5, 6), {"boxes": torch.rand(n, 4)})[:size] for n in range(size)]
    loaded = load(DataLoader(samples, size, collate_fn=lambda batch: tuple(zip(*batch))))
    assert indices(loaded) == list(range(size))
    for shown, sample in zip(loaded.samples, samples):
        assert torch.equal(shown.fields[1,], sample[1])


@pytest.mark.parametrize("longest", [3, 6])
@pytest.mark.parametrize("batch_first", [True, False])
def test_sorted_and_padded_rows_are_tied_to_their_samples(longest, batch_first):
    def pad(batch):
        return {"ids": pad_sequence(sorted(batch, key=len, reverse=True), batch_first), "scale": torch.ones(7)}

    samples = [torch.tensor([5]), torch.arange(10, 10 + longest), torch.tensor([20, 21])]
    loaded = load(DataLoader(samples, 3, collate_fn=pad))
    assert indices(loaded) == [1, 2, 0]
    assert list(loaded.samples[1].fields) == [("ids",)]
    assert loaded.samples[1].fields["ids",][:3].tolist() == [20, 21, 0]
    assert ("scale",) in loaded.batch


def test_mixed_rows_are_not_named():
    def mix(batch):
        images = torch.stack([image for image, _ in batch])
        return 0.3 * images + 0.7 * images.roll(1, 0) + 0.01

    loaded = load(DataLoader(Numbered(), 3, collate_fn=mix), count=3)
    assert titles(loaded) == ["row 0", "row 1", "row 2"]
    assert "samples 0, 1, 2" in loaded.notes[0]


def test_joined_boxes_stay_in_the_batch():
    def join(batch):
        return torch.stack([image for image, _ in batch]), torch.cat([boxes for _, boxes in batch])

    samples = [(torch.rand(3, 5, 5), torch.rand(number, 4)) for number in (0, 2, 1, 1)]
    assert list(load(DataLoader(samples, 4, collate_fn=join)).samples[0].fields) == [(0,)]


def test_a_collate_that_drops_samples_gives_fewer_rows():
    samples = [torch.rand(3, 5, 5) for _ in range(3)]
    loaded = load(DataLoader(samples, 3, collate_fn=lambda batch: torch.stack(batch[1:])))
    assert titles(loaded) == ["row 0", "row 1"]
    assert torch.equal(loaded.samples[0].fields[()], samples[1])


def test_lists_of_numbers_and_texts_under_the_default_collate():
    samples = [{"ids": [1, 2], "text": "a"}, {"ids": [3, 4], "text": "b"}]
    assert load(DataLoader(samples, 2)).samples[1].fields == {("ids",): [3, 4], ("text",): "b"}


def test_loaders_without_a_batch_size():
    assert indices(load(DataLoader(Numbered(), None), count=2)) == [0, 1]
    assert indices(load(DataLoader(Numbered(), batch_sampler=[[5, 3], [9]]))) == [5, 3, 9]
    table = torch.arange(40).reshape(20, 2)
    loaded = load(DataLoader(table, None, sampler=BatchSampler(range(20), 10, False)), count=3)
    assert [sample.fields[()].tolist() for sample in loaded.samples] == table[:3].tolist()


def test_a_stream_is_read_as_far_as_it_is_shown():
    assert titles(load(DataLoader(Counting(), 2), count=3))[-1] == "position 2 of the stream"
    assert load(Counting(), [3]).samples[0].fields[()] == 3
    assert load(Counting(), [9]).samples[0].error == "ValueError: the stream broke"


def test_the_loader_brings_its_source():
    for loader in (
        safeloader.SafeDataLoader(Numbered(), 2, source="{}.png".format),
        DataLoader(Numbered(), 2, collate_fn=safeloader.safe_collate(source="{}.png".format)),
    ):
        assert load(loader, [4]).samples[0].files == ("4.png",)


def test_each_sample_has_its_own_normalization_classes_and_file(folder):
    vision = pytest.importorskip("torchvision")
    from torchvision.transforms import Compose, Normalize, ToTensor, v2

    old = vision.datasets.ImageFolder(folder, Compose([ToTensor(), Normalize([0.5] * 3, [0.25] * 3)]))
    unused = v2.RandomApply([v2.Normalize([0.9], [0.9])], p=0)
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), unused, v2.Normalize([0.1], [0.2])]
    new = vision.datasets.ImageFolder(folder, v2.Compose(steps))
    first, second = load(DataLoader(Subset(ConcatDataset([old, new]), [0, 3]), 2)).samples
    assert first.context.normalizations == (Normalization((0.5,) * 3, (0.25,) * 3),)
    assert second.context.normalizations == (Normalization((0.1,), (0.2,)),)
    assert second.context.class_names == {0: "cat", 1: "dog"}
    assert second.files == (str(folder / "dog" / "0.png"),)


def test_kinds_survive_the_collate():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes([[1, 1, 2, 2]], format="XYWH", canvas_size=(8, 8))
    kind = load(DataLoader([(torch.rand(3, 8, 8), boxes)] * 2, 2)).samples[0].context.kinds[1,]
    assert (kind.name, kind.box_format) == ("boxes", "xywh")


def test_steps_are_those_of_the_load_that_is_shown(folder):
    vision = pytest.importorskip("torchvision")
    from torchvision import transforms

    def add_noise(image):
        return image + torch.rand(1)

    chain = [transforms.ToTensor(), transforms.Normalize([0.5], [0.5], inplace=True), add_noise]
    (sample,) = load(vision.datasets.ImageFolder(folder, transforms.Compose(chain)), 0, steps=True).samples
    names = ["reading 0.png", "ToTensor (step 1 of 3)", "Normalize (step 2 of 3)", "add_noise (step 3 of 3)"]
    assert [step.name for step in sample.steps] == names
    assert [len(step.context.normalizations) for step in sample.steps] == [0, 0, 1, 1]
    assert sample.steps[1].fields[()].min() == 0
    assert torch.equal(sample.steps[-1].fields[()], sample.fields[0,])
    assert sys.getprofile() is None

    broken = vision.datasets.ImageFolder(folder, transforms.Compose(chain[1:]))
    assert "TypeError" in load(broken, 0, steps=True).samples[0].steps[-1].error


class Tokenizer:
    def decode(self, ids):
        return ""

    def convert_ids_to_tokens(self, ids):
        return []


def test_the_tokenizer_of_a_collate_is_found():
    tokenizer = Tokenizer()
    tokenizer.backend = Tokenizer()
    for collate in (types.SimpleNamespace(tok=tokenizer), functools.partial(print, tok=tokenizer), lambda: tokenizer):
        assert tokenizer_of(collate) is tokenizer
    assert tokenizer_of(functools.partial(print, Tokenizer(), Tokenizer())) is None
    assert tokenizer_of(print) is None
    loader = DataLoader([1], collate_fn=lambda batch: (tokenizer, torch.tensor(batch)))
    assert load(loader).samples[0].context.tokenizer is tokenizer


def test_the_batch_does_not_repeat_what_its_rows_show():
    def collate(batch):
        images, targets = zip(*batch)
        return torch.stack(images), list(targets)

    data = [(torch.rand(3, 8, 8), {"boxes": torch.rand(count, 4)}) for count in (1, 2, 3)]
    loaded = load(DataLoader(data, 3, collate_fn=collate))
    assert list(loaded.batch) == [(0,)]
    assert [len(sample.fields[1, "boxes"]) for sample in loaded.samples] == [1, 2, 3]


def test_patches_of_one_sample_have_titles_of_their_own():
    collate = pytest.importorskip("monai.data").list_data_collate
    patches = [{"image": torch.rand(1, 8, 8)} for _ in range(2)]
    assert titles(load(DataLoader([patches], 1, collate_fn=collate))) == ["sample 0, row 0", "sample 0, row 1"]
