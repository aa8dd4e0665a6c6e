import html
import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import safeloader
from examples import Made, Stream
from safeloader import Report, SafeDataLoader, SafeLoaderWarning

NAN = float("nan")


def scan(target, **options):
    return safeloader.scan(target, **{"progress": False, "num_workers": 0, **options})


def both_forms(report):
    return str(report), html.unescape(report._repr_html_())


def table(rows=40, column=None):
    values = torch.rand(rows, 20)
    if column is not None:
        values[:, column] = NAN
    return values


def test_loader_and_scan_name_the_place_of_a_nan_alike():
    values = table()
    values[21, 6] = NAN
    dataset = TensorDataset(values)
    with pytest.warns(SafeLoaderWarning, match="sample 21 has 1 NaN value in column 6"):
        list(SafeDataLoader(dataset, 8))
    for text in both_forms(scan(dataset)):
        assert "has 1 NaN value in column 6" in text


def test_nan_in_one_column_of_every_row_is_one_finding_of_a_scan(workers):
    report = scan(TensorDataset(table(300, column=13)), num_workers=workers)
    (finding,) = report.findings
    assert (finding.problem, finding.field) == ("every sample has NaN in column 13", "sample[0]")
    assert report.bad_indices == [] and "a look" not in str(report)


def test_a_row_with_another_nan_keeps_its_own_finding():
    values = table(column=13)
    values[0, 2] = NAN
    problems = [(finding.index, finding.problem) for finding in scan(TensorDataset(values)).findings]
    assert problems == [(None, "every sample has NaN in column 13"), (0, "has 2 NaN values in columns 2, 13")]


def test_a_shared_column_is_found_in_sequences_of_any_length(workers):
    loader = DataLoader(Made(30, lambda index: table(3 + index, column=4)), 4, collate_fn=list)
    (finding,) = scan(loader, num_workers=workers).findings
    assert finding.problem == "every sample has NaN in column 4"


def test_a_shared_channel_of_infinity_is_named():
    image = np.ones((8, 8, 3))
    image[..., 2] = np.inf
    (finding,) = scan(Made(10, lambda index: {"image": image * (index + 1)})).findings
    assert finding.problem == "every sample has infinity in channel 2"


@pytest.mark.parametrize("rows", [range(39), range(0, 40, 2)])
def test_nan_that_some_row_lacks_is_not_said_of_every_sample(rows):
    values = table()
    values[list(rows), 13] = NAN
    assert scan(TensorDataset(values)).bad_indices == list(rows)


def test_nan_at_another_place_in_each_row_is_not_given_one_place():
    values = table(20)
    values.fill_diagonal_(NAN)
    report = scan(TensorDataset(values))
    assert len(report.findings) == 20
    assert "all 20 samples get the same warning" in str(report) and "replace" not in str(report)


@pytest.mark.parametrize("collate", [None, list])
def test_nan_in_one_column_of_every_row_is_one_finding_of_a_loader(workers, collate):
    loader = SafeDataLoader(TensorDataset(table(24, column=13)), 8, num_workers=workers, collate_fn=collate)
    with pytest.warns(SafeLoaderWarning, match="all 8 samples of this batch have NaN in column 13"):
        list(loader)
    assert [finding.index for finding in loader.findings] == [None]


def test_a_later_batch_of_nan_rows_still_names_each_of_them():
    values = table()
    values[16:24, 13] = NAN
    loader = SafeDataLoader(TensorDataset(values), 8)
    with pytest.warns(SafeLoaderWarning):
        list(loader)
    assert [finding.index for finding in loader.findings] == list(range(16, 24))


def test_each_example_shows_its_own_files(tmp_path):
    for index in range(24):
        np.save(tmp_path / f"image{index}.npy", np.ones(4 + index))
        np.save(tmp_path / f"mask{index}.npy", np.ones(4 + index + (index in (7, 9))))

    def load(index):
        return (np.load(tmp_path / f"image{index}.npy") * np.load(tmp_path / f"mask{index}.npy")).sum()

    report = scan(Subset(Made(24, load), range(2, 24)))
    assert report.bad_indices == [5, 7]
    for text in both_forms(report):
        for fact in ("image7.npy", "mask7.npy", "image9.npy", "mask9.npy", "index 7 of Made", "index 9 of Made"):
            assert fact in text
        assert text.count("in load") == 1


def test_a_fault_of_every_sample_is_said_first_and_once(tmp_path):
    report = scan(Made(30, lambda index: np.load(tmp_path / f"{index}.npz")))
    report.save(tmp_path / "report.json")
    for text in (str(report), str(Report.load(tmp_path / "report.json"))):
        assert "all 30 samples fail in the same way" in text.splitlines()[0]
        assert text.count("failed to load") == 1
    for text in both_forms(report):
        assert not any(words in text for words in ("exclude", "off the dataset's list", "need a look"))


def test_samples_that_all_fail_for_two_reasons_are_not_said_to_fail_in_the_same_way():
    report = scan(Made(30, lambda index: int("x") if index % 2 else [].index(1)))
    assert str(report).splitlines()[0].endswith("all 30 samples fail.")


def test_a_fault_of_most_samples_is_not_called_one_of_all():
    text = str(scan(Made(30, lambda index: 1 / (index == 4))))
    assert "29 of 30 samples" in text and "same way" not in text


def test_a_stream_that_fails_at_once_has_no_bad_sample(workers):
    report = scan(Stream(Made(5, lambda index: {}["key"])), num_workers=workers)
    (finding,) = report.findings
    assert finding.problem == "the stream failed before its first sample: KeyError: 'key'"
    assert (finding.position, report.scanned, report.partial) == (None, 0, True)
    assert "is bad" not in str(report)


def test_a_reader_of_chunks_does_not_blame_the_row_that_is_due(tmp_path):
    pandas = pytest.importorskip("pandas")
    lines = [json.dumps({"value": number}) for number in range(40)]
    lines[17] = lines[17][:5]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))

    class Rows(IterableDataset):
        def __iter__(self):
            with pandas.read_json(tmp_path / "rows.jsonl", lines=True, chunksize=10) as chunks:
                for chunk in chunks:
                    yield from chunk["value"].tolist()

    report = scan(Rows())
    (finding,) = report.findings
    assert finding.problem.startswith("the stream failed after 10 samples")
    assert (finding.position, report.scanned) == (None, 10)


def test_a_stream_that_makes_one_sample_at_a_time_still_names_its_position():
    (finding,) = scan(Stream(Made(20, lambda index: 1 / (index - 7)))).findings
    assert finding.position == 7


@pytest.mark.parametrize("lacking, is_kept", [({7}, True), ({7, 8, 30}, True), (range(0, 40, 4), False)])
def test_the_schema_keeps_a_key_that_nearly_all_samples_have(lacking, is_kept):
    samples = [{"ids": torch.ones(2 + index), "label": 1} for index in range(40)]
    for index in lacking:
        del samples[index]["label"]
    schema = scan(DataLoader(samples, 4, collate_fn=list)).schema
    assert not schema.check(samples[1])
    assert bool(schema.check({"ids": torch.ones(3)})) == is_kept
