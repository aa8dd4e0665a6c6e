import pytest
import torch
from steps import reads_the_graph
from torch import nn

from examples import Net
from safeloader import SafeDataLoader, SafeLoaderWarning, explain, guard
from safeloader._core.sketch import sketch_of

LAYOUTS = {
    "channels last": lambda image: image.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "transposed": lambda image: image.transpose(1, 2).contiguous().transpose(1, 2),
    "cropped": lambda image: torch.cat([image, image], 2)[..., : image.shape[2]],
}


def detect(model, images, boxes):
    for box in boxes:
        assert box[0, 2] > box[0, 0], "a box has no width"
    return sum(model.body(image).mean() for image in images)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_detector_names_its_sample_whatever_the_strides_of_its_images(layout):
    samples = []
    for index in range(12):
        right = 5 if index == 10 else 30 + index
        samples.append((LAYOUTS[layout](torch.rand(3, 60 + index, 70)), torch.tensor([[5.0, 5, right, 30]])))
    model = Net(detect, body=nn.Conv2d(3, 2, 3))
    guard(model)
    with pytest.raises(AssertionError) as caught:
        for images, boxes in SafeDataLoader(samples, 4, collate_fn=lambda batch: tuple(zip(*batch))):
            model(images, boxes).backward()
    assert explain(caught.value).index == 10


@pytest.mark.parametrize("shape", [(3, 70, 80), (4, 3, 40, 50), (2, 3, 12, 14, 16)])
def test_a_sketch_has_the_same_values_with_the_channels_last_in_memory(shape):
    tensor = torch.rand(shape)
    channels = min(len(shape) - 3, 1)
    moved = tensor.movedim(channels, -1).contiguous().movedim(-1, channels)
    assert torch.equal(sketch_of(moved).values, sketch_of(tensor).values)


def findings_on_patches(volumes, change=lambda patches: patches):
    """Trains on two patches of each volume, which the collate puts into one batch."""
    samples = [torch.stack([volume[:, :6], volume[:, 2:]]) for volume in volumes]
    model = nn.Conv3d(1, 3, 3)
    handle = guard(model)
    loader = SafeDataLoader(samples, 4, collate_fn=lambda batch: torch.cat(batch))
    with pytest.warns(SafeLoaderWarning):
        for patches in loader:
            model(change(patches)).square().mean().backward()
    return [finding for finding in handle.findings if finding.check == "non-finite-step"]


def test_a_nan_in_one_of_several_patches_names_their_sample():
    volumes = torch.rand(12, 1, 8, 8, 8)
    volumes[9, 0, 4, 4, 4] = torch.nan
    (finding,) = findings_on_patches(volumes)
    assert finding.index == 9 and "learning rate" not in str(finding)


@reads_the_graph
def test_a_nan_that_the_loop_puts_in_the_input_blames_no_sample_and_no_learning_rate():
    (finding,) = findings_on_patches(torch.rand(12, 1, 8, 8, 8), change=lambda patches: (patches - 0.5).log())
    assert finding.index is None and "learning rate" not in str(finding)
    assert "what the loop does to the batch" in str(finding)
