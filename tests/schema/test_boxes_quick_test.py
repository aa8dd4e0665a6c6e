"""The quick test of boxes passes none that `errors` would refuse."""

import pytest
import torch

from safeloader import SafeDataLoader, Schema, kinds


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("collate", [None, list])
def test_the_loader_refuses_the_samples_that_the_schema_does(box_format, collate):
    boxes = torch.randint(-6, 40, (300, 1, 4), generator=torch.Generator().manual_seed(0)).float()
    boxes[:20] = torch.tensor([8.0, 8, 12, 12])
    data = [{"image": torch.zeros(3, 24, 32), "boxes": each} for each in boxes]
    schema = Schema({"boxes": kinds.Boxes(box_format, normalized=False)})
    loader = SafeDataLoader(data, 1, schema=schema, mode="warn", ignore="kind", collate_fn=collate)
    list(loader)
    refused = [index for index, sample in enumerate(data) if schema.check(sample)]
    assert 0 < len(refused) < 280
    assert [finding.index for finding in loader.findings] == refused
