import collections
import dataclasses

import numpy as np
import pytest
import torch

from examples import Made
from safeloader import SafeDataLoader, Schema, SchemaError

Pair = collections.namedtuple("Pair", "image label")
IMAGE = torch.zeros(3, 8, 6)


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    label: int


@pytest.mark.parametrize(
    "spec",
    [
        *("C×H×W", "3x8x6", "3, H, W", "3 H W", "(3, H, W)", "3 x H x W", "3xHxW", "[C=3, 1..8, W=6..]", "..., 6"),
        *("_, _, -1", "f32[3, ...]", "float[3, ...] in 0..1", "float32[3, H, W] finite"),
        *((3, 8, 6), ("C", "H", "W"), (None, 8, None), (..., 6), torch.Size([3, 8, 6]), [3, "H", "W"]),
    ],
)
def test_spellings_of_one_shape(spec):
    schema = Schema(spec)
    assert schema.check(IMAGE) == schema.check(IMAGE.numpy()) == []
    assert [finding.check for finding in schema.check(torch.zeros(8))] == ["schema"]
    assert eval(repr(schema)) == schema


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ("int[] in 0..9", 9, 10),
        ("int[] in 0..9", np.uint8(3), 3.0),
        ("int64[H, W] in 0..20, 255", torch.tensor([[0, 255]]), torch.tensor([[0, 21]])),
        ("float[T=1..4, 2] finite", [[0.5, 1.0]], [[0.5, float("inf")]]),
        ("[_] in 0..", np.array([0.0, 5.0]), np.array([float("nan")])),
        ("[2] in 0..0.1", torch.tensor([0.0, 0.1]), torch.tensor([0.0, 0.11])),
        ("N×N", torch.zeros(2, 2), torch.zeros(2, 3)),
        ("max_len", torch.zeros(5), torch.zeros(5, 5)),
        ("long[2]", torch.zeros(2).long(), torch.zeros(2).int()),
        (int, torch.tensor(1), torch.tensor([1])),
        (("3×H×W", int), (IMAGE, 1), (IMAGE, 1, 2)),
        (("[T]", "[T]"), (torch.zeros(2), [1, 2]), (torch.zeros(2), [1, 2, 3])),
        (
            {"image": "3×H×W", "mask": "H×W"},
            {"image": IMAGE, "mask": IMAGE[0], "x": 1},
            {"image": IMAGE, "mask": IMAGE[0].T},
        ),
        ({"path": str, "meta": None}, {"path": "a", "meta": object()}, {"path": "a"}),
        ({"label": int}, Record(IMAGE, 1), Record(IMAGE, "cat")),
        ({"label": "int"}, Pair(IMAGE, 1), Pair(IMAGE, 0.5)),
        ("3×H×W", (IMAGE, 1), (IMAGE.permute(1, 2, 0), 1)),
        ("3×H×W", {"image": IMAGE, "label": 1}, {"image": IMAGE, "mask": IMAGE}),
        (Record, Record(IMAGE, 1), IMAGE),
    ],
)
def test_what_fits_and_what_does_not(spec, good, bad):
    assert Schema(spec).check(good) == []
    assert len(Schema(spec).check(bad)) == 1


def test_a_finding_has_field_expected_and_got():
    (finding,) = Schema({"image": "3×H×W"}).check({"image": torch.zeros(1, 4, 4)})
    assert (finding.field, finding.expected, finding.got) == ("sample['image']", "[3, H, W]", "[1, 4, 4]")


def cyclic():
    spec = {}
    spec["again"] = spec
    return spec


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("CHW", '"CxHxW"'),
        ("3*224*224", '"3, 224, 224"'),
        ("float[3] in [0, 1]", "in 0..1"),
        (("3xHxW", 10), "int[] in 0..9"),
        ("flaot32[3]", "float32"),
        ("float32 3 H W", "float32[3, H, W]"),
        ("..., 3, ...", "only once"),
        ("[9..2]", "2..9"),
        ((None, None), "ambiguous"),
        ("", "no shape"),
        (torch.float32, "float32[...]"),
        ("__import__('os').getpid()", "write one field"),
        pytest.param("3," * 6000, "10,000 characters", id="long"),
        (cyclic(), "32 levels"),
    ],
)
def test_a_malformed_schema_shows_the_right_spelling(spec, advice):
    with pytest.raises(SchemaError) as caught:
        SafeDataLoader([1], schema=spec)
    assert advice in str(caught.value)
    assert len(str(caught.value)) < 600


def test_a_cyclic_sample_is_a_finding():
    sample = []
    sample.append(sample)
    assert "32 levels" in str(Schema("3×4").check(sample)[0])


def test_inference_fixes_the_axes_that_most_samples_share():
    dataset = Made(500, lambda i: {"x": torch.zeros(3 if i % 50 else 1, 1 + i % 7), "y": i, "name": "a"})
    assert Schema.infer(dataset) == Schema({"x": "float32[3, _]", "y": int, "name": str})


def test_inference_says_why_it_has_nothing():
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        Schema.infer(Made(3, lambda i: 1 / 0))


def test_a_tuple_for_a_mapping_is_told_to_be_a_dict():
    schema = Schema(("3", int))
    (finding,) = schema.check({"x": torch.rand(3), "y": 1})
    assert "with a dict of the same keys" in finding.help[0]
    (finding,) = schema.check((torch.rand(3), 1, 2))
    assert finding.help == ()
