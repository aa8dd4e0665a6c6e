import gc
import io
import re
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import safeloader
from examples import Made, python

transforms = pytest.importorskip("torchvision.transforms")
ImageFolder = pytest.importorskip("torchvision.datasets").ImageFolder

HOSTILE = "<script>alert(1)</script>\x1b[2J\u202e\ud800é"


@pytest.fixture
def photos(tmp_path):
    for name, colour in (("cherry", (255, 0, 0)), ("sky", (0, 0, 255))):
        (tmp_path / name).mkdir()
        Image.new("RGB", (40, 40), colour).save(tmp_path / name / "a.png")
    steps = [transforms.Resize(32), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    return ImageFolder(tmp_path, transforms.Compose(steps))


def test_the_text_has_the_batch_each_sample_its_file_and_its_class(photos):
    view = safeloader.show(DataLoader(photos, batch_size=2))
    for words in ("float32[2, 3, 32, 32]", "sample 1", "a.png", "float32[3, 32, 32]", "0 (cherry)", "1 (sky)"):
        assert words in str(view)
        assert words in view._repr_html_()
    assert repr(view) == str(view)


def test_steps_are_listed_in_order_with_their_pictures(photos):
    view = safeloader.show(photos, [0], steps=True)
    assert re.search(r"\n  Resize.*\n  ToTensor.*\n  Normalize", str(view), re.DOTALL)
    assert view._repr_html_().count("<img") >= 4


def test_a_sample_that_fails_is_shown_beside_the_others():
    text = str(safeloader.show(Made(3, lambda i: torch.randn(50) * (1 / (i - 1)))))
    assert "failed: ZeroDivisionError" in text
    assert text.count("; mean ") == 2


def test_a_short_row_of_numbers_is_a_table():
    view = safeloader.show([torch.tensor([1.5, float("nan"), 3, 0, 0]), torch.tensor([4.0, 5, 6, 7, 8])])
    assert re.search(r"\[0\] +\[1\] +\[2\].*\nsample 0 +1.5 +NaN +3 +0 +0\nsample 1 +4 +5 +6 +7 +8", str(view))
    assert "<td>1.5</td><td>NaN</td>" in view._repr_html_()


def test_a_few_numbers_are_listed_in_their_order_and_categories_are_no_tokens():
    text = str(safeloader.show([(torch.tensor([[9, 2, 30, 4]]), torch.arange(10))]))
    assert "int64[1, 4]  [9, 2, 30, 4]" in text
    assert "[8]  [9]" in text
    assert "token" not in text


def test_forty_numbers_take_a_line_each_for_all_samples():
    text = str(safeloader.show([{f"f{field}": field + row / 2 for field in range(40)} for row in range(6)]))
    assert re.search(r"sample\['f39'\] +39 +39.5 +40 +40.5 +41 +41.5", text)
    assert len(text.splitlines()) < 50


def test_only_a_class_gets_the_name_of_a_class():
    dataset = Made(1, lambda i: {"label": 1, "page": 1})
    dataset.classes = ["cat", "dog"]
    assert str(safeloader.show(dataset)).count("(dog)") == 1


def test_users_text_stays_text(tmp_path, monkeypatch):
    def make(index):
        if index:
            raise ValueError(HOSTILE)
        return {HOSTILE: HOSTILE, "row": {HOSTILE: [1.0, 2.0]}}

    view = safeloader.show(Made(2, make))
    view.save(tmp_path / "view.html")
    view.save(tmp_path / "view.png")
    page = (tmp_path / "view.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert not re.search("<script|\x1b|\u202e|https?:|url\\(", page)
    assert "default-src 'none'" in page
    assert "<script>alert(1)</script>\\x1b[2J\\u202e\\ud800é" in str(view)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert str(view).isascii()


def test_the_style_reaches_nothing_else_in_a_notebook():
    style = re.search("<style>(.*)</style>", safeloader.show([1])._repr_html_(), re.DOTALL)[1]
    selectors = [each for rule in re.findall(r"([^{}]+)\{", style) for each in rule.split(",")]
    assert [each.strip() for each in selectors if ".safeloader-view" not in each] == [
        "@media (prefers-color-scheme: dark)"
    ]


def test_the_sheet_holds_each_picture(photos, tmp_path):
    safeloader.show(photos).save(tmp_path / "SHEET.PNG")
    pixels = np.asarray(Image.open(tmp_path / "SHEET.PNG").convert("RGB"))
    for colour in ((255, 0, 0), (0, 0, 255)):
        assert (pixels == colour).all(axis=-1).sum() >= 32 * 32


def test_the_sheet_marks_the_tokens_in_the_loss(tmp_path):
    def green_pixels(labels):
        safeloader.show([{"input_ids": [11, 12, 13], "labels": labels}]).save(tmp_path / "sheet.png")
        return (np.asarray(Image.open(tmp_path / "sheet.png")) == (27, 122, 67)).all(axis=-1).sum()

    assert green_pixels([11, 12, 13]) > green_pixels([-100, -100, 13]) > green_pixels([-100] * 3) == 0


@pytest.mark.parametrize("name", ["view.jpg", "view"])
def test_another_suffix_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"\.html or \.png"):
        safeloader.show([1]).save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_odd_data_is_listed(tmp_path):
    odd = [None, b"x", 1j, 10**30, torch.empty(0), torch.eye(3).to_sparse(), torch.empty(3, device="meta"), object()]
    view = safeloader.show([{"input_ids": each, "labels": each} for each in odd])
    view.save(tmp_path / "view.png")
    assert str(view).count("sample['input_ids']") == len(odd)


def test_a_view_keeps_nothing_alive():
    samples = [torch.rand(3, 8, 8)]
    dataset = Made(1, samples.__getitem__)
    references = [weakref.ref(dataset), weakref.ref(samples[0])]
    view = safeloader.show(dataset)
    del dataset, samples
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert "float32[3, 8, 8]" in str(view)


def test_without_pillow_there_are_numbers(tmp_path):
    code = """
import sys; sys.modules["PIL"] = None
import safeloader, torch
view = safeloader.show([torch.rand(3, 32, 32)])
print(view)
view.save("view.html")
view.save("view.png")
"""
    result = python("-c", code, cwd=tmp_path)
    assert "float32[3, 32, 32]" in result.stdout
    assert "pip install pillow" in result.stdout
    assert result.stderr.splitlines()[-1] == "ImportError: Pictures need Pillow: pip install pillow"
    assert [path.name for path in tmp_path.iterdir()] == ["view.html"]
