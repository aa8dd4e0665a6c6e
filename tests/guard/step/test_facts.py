"""Every failure of a step shows what the layer was built for, what it got, and what else the batch holds."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from steps import ODD, failure, mlp, pad, rows
from torch import nn

from examples import Net
from safeloader import Report, SafeDataLoader, explain, guard


def finding_of(model, samples, step, batch_size=8, **options):
    """Returns what an uncaught exception would show: the model is not run again."""
    with guard(model), pytest.raises(Exception) as caught:
        for batch in SafeDataLoader(samples, batch_size, **options):
            step(model, batch)
    return getattr(caught.value, "finding", None) or explain(caught.value)


def tiles():
    return [{"tile": torch.cat([torch.rand(3, 64, 64), torch.ones(1, 64, 64)]), "edges": torch.eye(64).long()}] * 16


@pytest.mark.parametrize("move", [lambda tile: tile, torch.clone], ids=["itself", "a copy"])
def test_the_whole_message(move):
    model = Net(lambda m, x: m.encoder(x), encoder=nn.Sequential(nn.Conv2d(3, 16, 3)))
    finding = finding_of(model, tiles(), lambda model, batch: model(move(batch["tile"])), ignore="same-object")
    headline, layer, got, also, *rest = str(finding).splitlines()
    assert headline == "every sample's 'tile' has 4 channels, but encoder.0 (Conv2d) was built for 3"
    assert layer == "  layer:  encoder.0, Conv2d(in_channels=3, out_channels=16)"
    assert got.startswith("  got:    batch['tile']  float32[8, 4, 64, 64]") and "channel 3 is 1 throughout" in got
    assert also == "  also:   batch['edges']  int64[8, 64, 64]  values 0, 1"
    assert [line.split(":")[0].strip() for line in rest] == ["at", "where", "check", "help"]
    assert (finding.index, finding.blame) == (None, "nothing")


def test_a_loss_that_is_a_function():
    finding = failure(mlp(), rows(lambda x, y: (x, 9)), F.cross_entropy)
    assert (finding.index, finding.built) == (ODD, "cross_entropy")
    assert finding.inputs[0].startswith("input  float32[8, 4]")
    assert finding.inputs[1] == "target = batch[1]  int64[8]  values 0, 1, 2, 3, 9"


def test_a_loss_written_by_hand_has_facts_and_no_guess():
    def loss(out, y):
        return (out - y).square().mean()

    finding = failure(mlp(), [(x, torch.rand(3)) for x, _ in rows()], loss)
    assert [line.split("  ")[:2] for line in finding.inputs] == [
        ["out", "float32[8, 4]"],
        ["y = batch[1]", "float32[8, 3]"],
    ]
    assert (finding.help, "first batch" in finding.details[-1]) == ((), True)


def test_a_field_that_the_loop_has_cast_and_let_go_of():
    cast = lambda batches: ((x, y.float()) for x, y in batches)  # noqa: E731
    finding = failure(mlp(), rows(), through=cast)
    assert finding.inputs[1].startswith("target, from batch[1]  float32[8]")
    assert "batch[1]  int64[8]  values 0, 1, 2, 3" in finding.other_fields


def test_an_input_is_not_called_a_field_where_two_are_equal():
    samples = [{"one": (x := torch.rand(7)), "other": x.clone()} for _ in range(16)]
    finding = finding_of(mlp(), samples, lambda model, batch: model(batch["other"].clone()))
    assert finding.inputs[0].startswith("input  float32[8, 7]")


@pytest.mark.parametrize("is_moved", [False, True])
def test_forty_fields(is_moved):
    def step(model, batch):
        if is_moved:
            batch = {name: field.clone() for name, field in batch.items()}
        model(batch["last"])

    samples = [{**{f"f{n}": torch.rand(1) for n in range(39)}, "last": torch.rand(6).double()} for _ in range(16)]
    finding = finding_of(mlp(), samples, step)
    assert finding.problem.startswith("every sample's 'last' is float64")
    (others,) = finding.other_fields
    assert others.startswith("batch['f0'], batch['f1'], batch['f2'] and 36 more  float32[8, 1]")


def test_forty_fields_of_forty_shapes_fit_a_few_lines():
    samples = [{f"f{n}": torch.rand(n + 1) for n in range(40)} for _ in range(16)]
    finding = finding_of(mlp(), samples, lambda model, batch: model(batch["f0"]))
    assert len(finding.other_fields) == 4 and finding.other_fields[-1].endswith("and 33 more")


def test_a_list_of_detection_targets():
    class Detector(nn.Linear):
        def forward(self, images, targets):
            raise ValueError("boxes have four corners")

    def sample(number):
        boxes = 1 + number % 3
        return torch.rand(3, 20 + number, 20), {"boxes": torch.rand(boxes, 5), "labels": torch.ones(boxes).long()}

    samples = list(map(sample, range(16)))
    collate = lambda samples: tuple(zip(*samples))  # noqa: E731
    finding = finding_of(Detector(2, 2), samples, lambda model, batch: model(*batch), collate_fn=collate)
    assert [line.split("  ")[:2] for line in finding.inputs] == [
        ["images[i] = batch[0][i]", "float32[3, 20..27, 20]"],
        ["targets[i]['boxes'] = batch[1][i]['boxes']", "float32[1..3, 5]"],
        ["targets[i]['labels'] = batch[1][i]['labels']", "int64[1..3]"],
    ]


def test_a_loop_that_goes_on_after_a_failure_keeps_no_batch_alive():
    guard(model := mlp())
    gc.disable()
    try:
        references = []
        for batch in SafeDataLoader([{"x": torch.rand(7), "other": torch.rand(5000)} for _ in range(16)], 8):
            references.append(weakref.ref(batch["other"]))
            try:
                model(batch["x"])
            except RuntimeError as error:
                assert error.finding.other_fields
        del batch
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_what_locals_has_returned_is_left_whole():
    guard(model := mlp())
    settings = locals()
    with pytest.raises(RuntimeError):
        for x in SafeDataLoader(torch.rand(16, 7), 8):
            model(x)
    assert settings["model"] is model


def test_a_saved_report_has_no_values_of_the_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    finding = failure(mlp(), [(torch.rand(7), 31337) for _ in range(16)])
    assert "31337" in str(finding)
    Report.load(tmp_path / "log").save(tmp_path / "report.json")
    saved = (tmp_path / "report.json").read_text()
    assert "in_features=6" in saved and "31337" not in saved


# One sample or all


def test_the_only_sample_of_a_batch_is_named_if_it_is_unlike_those_before():
    finding = failure(mlp(), rows(lambda x, y: (x.double(), y)), batch_size=1)
    assert (finding.index, finding.problem.startswith("is float64")) == (ODD, True)


def test_a_first_batch_of_one_names_no_sample():
    finding = failure(mlp(), [(x.double(), y) for x, y in rows()], batch_size=1)
    assert (finding.index, finding.blame, "all may have the fault" in finding.details[0]) == (None, None, True)


def test_one_odd_batch_is_not_called_every_sample():
    samples = [(torch.rand(7 if 40 <= number < 48 else 6), 0) for number in range(64)]
    finding = failure(mlp(), samples, collate_fn=lambda samples: torch.utils.data.default_collate(samples))
    assert (finding.index, finding.blame, "every" in finding.problem) == (None, None, False)
    assert finding.details == ("batch[0] is float32[8, 7], and in the batch before it was float32[8, 6]",)


def test_an_input_that_cannot_be_cut_into_samples_proves_nothing_of_them():
    def run(model, x):
        if x.max() > 50:
            raise ValueError("too far out")
        return model.body(x.T)

    transposed = lambda batches: ((x.T, y) for x, y in batches)  # noqa: E731
    finding = failure(Net(run, body=mlp()), rows(lambda x, y: (x + 99, y)), through=transposed)
    assert (finding.blame, "unlikely to be in every sample" in finding.details[-1]) == (None, True)


def test_explain_finds_that_every_sample_fails():
    def run(model, x):
        raise ValueError("never content")

    finding = failure(Net(run, body=mlp()), rows())
    assert (finding.blame, "every sample fails alone" in finding.details[-1]) == ("nothing", True)
    assert "samples 0" not in str(finding)


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
@pytest.mark.parametrize("odd", [2, ODD])
def test_one_sample_whose_dtype_the_collate_spreads_is_not_called_every_sample(odd):
    samples = rows()
    samples[odd] = (samples[odd][0].double(), 0)
    finding = failure(mlp(), samples)
    assert "every sample" not in finding.problem and finding.blame != "nothing"
    assert finding.index == {2: None, ODD: ODD}[odd]


def test_one_long_sample_that_the_others_are_padded_to_is_not_cleared():
    samples = rows()
    samples[2] = (torch.rand(7), 0)
    finding = failure(mlp(), samples, collate_fn=pad)
    assert (finding.blame, "from 6 to 7 long" in finding.details[0]) == (None, True)
    assert failure(mlp(), [(torch.rand(7), 0) for _ in range(16)], collate_fn=pad).blame == "nothing"


def test_one_grey_image_is_no_reason_to_change_the_layer():
    samples = [(torch.rand(1 if number == 9 else 3, 5, 5), torch.zeros(5, 5).long()) for number in range(16)]
    finding = failure(nn.Conv2d(3, 2, 1), samples, batch_size=1)
    assert finding.index == 9
    assert finding.help == ('open the image with .convert("RGB"), or repeat its channel three times',)


@pytest.mark.parametrize(("empty", "blame"), [({0}, None), (range(16), "nothing")])
def test_the_first_item_of_a_list_does_not_speak_for_the_others(empty, blame):
    model = Net(lambda m, boxes: [m.head(each) for each in boxes], head=nn.Linear(4, 2))
    samples = [torch.rand(0) if number in empty else torch.rand(2, 4) for number in range(16)]
    assert finding_of(model, samples, lambda model, batch: model(batch), collate_fn=list).blame == blame


@pytest.mark.filterwarnings("ignore::safeloader.SafeLoaderWarning")
def test_one_sample_of_float64_is_not_cleared_where_an_op_refuses_it():
    model = Net(lambda m, x: x @ m.head.weight.T, head=nn.Linear(6, 4))
    assert failure(model, rows(lambda x, y: (x.double(), y))).blame != "nothing"


def test_a_field_of_a_tuple_is_not_named_like_a_sample():
    finding = failure(mlp(), [(x.double(), y) for x, y in rows()])
    assert finding.problem.startswith("in every sample, batch[0] is float64")
