"""Token checks where no custom collate runs: in a scan of padded samples, and on the stacked labels of a batch."""

import pytest
import torch

import safeloader
from safeloader import SafeDataLoader


@pytest.mark.parametrize(("label_of_padding", "fields"), [(0, ["sample['labels']"]), (-100, [])])
def test_a_scan_sees_padding_as_a_target_in_samples_that_the_default_collate_stacks(label_of_padding, fields):
    ids = torch.tensor([5, 9, 7, 2, 0, 0, 0])
    labels = ids.masked_fill(ids == 0, label_of_padding)
    data = [{"input_ids": ids + 0, "attention_mask": (ids != 0).long(), "labels": labels + 0} for _ in range(12)]
    report = safeloader.scan(SafeDataLoader(data, 4), num_workers=0)
    assert [each.field for each in report.findings if each.check == "tokens"] == fields


@pytest.mark.parametrize("stray", [-101, -99, -1, 10])
def test_a_label_beside_or_between_two_ranges_is_found(stray):
    data = [torch.tensor([-100, 0, 9]) for _ in range(12)]
    data[9][1] = stray
    with pytest.raises(safeloader.SampleError, match=f"sample 9 has the value {stray}"):
        list(SafeDataLoader(data, 4, schema="int[3] in -100, 0..9"))
