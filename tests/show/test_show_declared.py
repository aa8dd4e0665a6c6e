"""`show` and the thumbnails of `scan` draw a field as the kind that the schema declares."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from safeloader import SafeDataLoader, kinds, scan, show
from safeloader._show.palette import IGNORED_PIXELS, colour_of

PHOTO = torch.zeros(3, 96, 96)


@pytest.fixture(autouse=True)
def _own_faults_are_raised(monkeypatch):
    monkeypatch.setenv("SAFELOADER_DEBUG", "1")


@pytest.fixture(params=["dataset", "loader"])
def view_of(request):
    def view(sample, schema):
        if request.param == "dataset":
            return show([sample] * 2, schema=schema)
        return show(SafeDataLoader([sample] * 2, 2, schema=schema))

    return view


def picture(view):
    (only,) = view._snapshot.cards[0].pictures
    return only


def has(png, colour):
    return (np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) == colour).all(axis=2)


@pytest.mark.parametrize(
    ("kind", "box"),
    [
        (kinds.Boxes("xywh"), [48.0, 24, 24, 48]),
        (kinds.Boxes("cxcywh"), [60.0, 48, 24, 48]),
        (kinds.Boxes("xyxy", normalized=True), [0.5, 0.25, 0.75, 0.75]),
    ],
    ids=repr,
)
def test_boxes_are_drawn_in_their_format(view_of, kind, box):
    drawn = picture(view_of({"x": PHOTO, "y": torch.tensor([box])}, {"x": kinds.Image(), "y": kind}))
    is_drawn = has(drawn.png, colour_of(1))
    rows, columns = np.nonzero(is_drawn)
    corners = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / len(is_drawn)
    assert corners == pytest.approx([0.5, 0.25, 0.75, 0.75], abs=0.02)
    assert f"as {kind.format}" in drawn.caption


def test_boxes_in_nested_lists():
    view = show([(PHOTO, [[1, 2, 30, 40], [50, 50, 9, 9]])], schema=(None, kinds.Boxes("xywh")))
    assert "2 boxes, as xywh" in picture(view).caption


def masked():
    mask = torch.zeros(96, 96, dtype=torch.uint8)
    mask[:30], mask[60:] = 255, 3
    return {"x": PHOTO, "depth": mask}, {"depth": kinds.Mask(21, ignore=255)}


def test_ignored_pixels_are_grey(view_of):
    drawn = picture(view_of(*masked()))
    assert (IGNORED_PIXELS, "255 (ignored)") in drawn.legend
    assert has(drawn.png, IGNORED_PIXELS).any()


def test_a_thumbnail_is_drawn_by_the_kinds():
    sample, schema = masked()
    odd = {**sample, "depth": sample["depth"].clone()}
    odd["depth"][40] = 30
    report = scan([sample] * 5 + [odd], schema=schema, num_workers=0, progress=False)
    assert any(has(each.png, IGNORED_PIXELS).any() for each in report.pictures)


def test_a_short_recording_is_a_waveform(view_of):
    wave = torch.rand(800) - 0.5
    assert picture(view_of({"x": wave}, kinds.Audio())).caption == picture(show([{"audio": wave}])).caption
    assert picture(show([{"x": wave}])).caption != picture(show([{"audio": wave}])).caption


def test_columns_have_their_names(view_of):
    schema = (kinds.Columns(["age", "pay\x1b"]), None)
    (table,) = view_of((torch.tensor([31.0, 5]), 1), schema)._snapshot.tables
    assert table.rows[0][1:] == ("age", "pay\\x1b")
    assert [name for _, name in picture(view_of((torch.rand(50, 2), 1), schema)).legend] == ["age", "pay\\x1b"]


@pytest.mark.parametrize("name", ["input_ids", "x"])
def test_tokens_are_read_with_their_tokenizer(view_of, name):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "red": 1, "fox": 2}, unk_token="?"))
    assert "red fox" in str(view_of({name: torch.tensor([1, 2])}, {name: kinds.Tokens(tokenizer)}))
