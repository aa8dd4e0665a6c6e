"""A kind of the user's own is a field's schema wherever one can be, and its errors are found on every path."""

import pickle

import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import safeloader
from safeloader import SafeDataLoader, SampleError, Schema, SchemaError
from safeloader._schema.kinds.base import Kind, Problem


class Rising(Kind):
    def errors(self, field):
        numbers = field.numbers
        if (numbers[1:] < numbers[:-1]).any():
            yield Problem("has values that fall", help="sort them")


class AsLongAsTheNext(Kind):
    def shape_errors(self, field):
        if len(field.value) != len(field.fields[(1,)]):
            yield Problem("has another length than its labels")


def rows_with_one_that_falls():
    rows = torch.arange(4.0).repeat(700, 1)
    rows[613, 2] = -1
    return rows


@pytest.mark.parametrize("path", ["stacked", "custom", "gathered"])
def test_an_error_names_its_sample_however_late(path):
    data = TensorDataset(rows_with_one_that_falls(), torch.zeros(700))
    if path != "gathered":
        data = list(data)
    loader = SafeDataLoader(data, 16, schema=(Rising("[4]"), None), collate_fn=list if path == "custom" else None)
    with pytest.raises(SampleError, match="sample 613 has values that fall") as caught:
        list(loader)
    assert caught.value.finding.check == "schema"
    assert "sort them" in caught.value.finding.help


def test_scan_finds_the_error_and_exclude_drops_it():
    data = list(rows_with_one_that_falls())
    report = safeloader.scan(data, schema=Rising(), num_workers=0)
    assert [(finding.check, finding.index) for finding in report.findings] == [("schema", 613)]
    assert len(safeloader.exclude(data, report)) == 699


def test_a_shape_error_may_depend_on_a_field_that_the_schema_leaves_out():
    data = [(torch.zeros(index % 3 + 1), torch.zeros(index % 3 + 1)) for index in range(60)]
    data[50] = (torch.zeros(2), torch.zeros(3))
    with pytest.raises(SampleError, match="sample 50 has another length than its labels"):
        list(SafeDataLoader(data, 4, schema=AsLongAsTheNext(), collate_fn=list))


def test_a_kind_takes_a_pil_image_with_its_limits():
    data = [{"mask": Image.new("L", (6, 5), 9 if index == 11 else 1)} for index in range(12)]
    schema = Kind("uint8[5, 6] in 0..3")
    with pytest.raises(SampleError, match="sample 11 has the value 9"):
        list(SafeDataLoader(data, 4, schema=schema, collate_fn=list))
    report = safeloader.scan(data, schema=schema, num_workers=0)
    assert [finding.index for finding in report.findings if finding.check == "schema"] == [11]


def test_repr_equality_and_pickling():
    schema = Schema({"x": Rising("[4]"), "y": (Rising(), int)})
    assert repr(schema) == "Schema({'x': Rising(shape='[4]'), 'y': (Rising(), 'int[]')})"
    assert {pickle.loads(pickle.dumps(schema))} == {schema}
    assert Schema("[4]") != Schema(Rising("[4]")) != Schema(Kind("[4]"))


def test_a_schema_that_was_pickled_without_kinds_loads():
    schema = pickle.loads(pickle.dumps(Schema("[4]")))
    del vars(schema._spec)["kind"]
    assert pickle.loads(pickle.dumps(schema)) == Schema("[4]")


@pytest.mark.parametrize(
    ("schema", "words"), [((Rising, int), r"write Rising\(...\)"), (Rising(str), "one array"), (Rising("CHW"), "CxHxW")]
)
def test_mistakes(schema, words):
    with pytest.raises(SchemaError, match=words):
        Schema(schema)


class Small(Kind):
    calls = 0

    def quick_test(self, example):
        return lambda value: bool(value.max() < 9)

    def errors(self, field):
        Small.calls += 1
        if field.numbers.max() > 99:
            yield Problem("is large")


class SmallAndEven(Small):
    def errors(self, field):
        if field.numbers.max() % 2:
            yield Problem("is odd")


@pytest.mark.parametrize("collate", [None, list])
def test_a_quick_test_spares_errors_and_hides_none(collate):
    data = [torch.zeros(2) for _ in range(40)]
    Small.calls = 0
    list(SafeDataLoader(data, 4, schema=Small(), collate_fn=collate, ignore="kind"))
    assert Small.calls == 0
    data[20] += 3
    data[25] += 50
    data[30] += 100
    with pytest.raises(SampleError, match="sample 30 is large"):
        list(SafeDataLoader(data, 4, schema=Small(), collate_fn=collate))
    with pytest.raises(SampleError, match="sample 20 is odd"):
        list(SafeDataLoader(data, 4, schema=SmallAndEven(), collate_fn=collate))
