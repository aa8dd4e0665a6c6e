"""A finding says how far its evidence goes, and doing what it advises costs no healthy file."""

import errno
import io
import json
import os
import random
import urllib.error

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from examples import Made, Numbers, error_of, npy_files, warned, warnings_of
from safeloader import SafeDataLoader, exclude, scan
from systems import needs_replay

BAD = 13
DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:150]),
    "garbage": lambda path: path.write_bytes(b"<html>not found</html>"),
    "an extra axis": lambda path: np.save(path, np.ones((2, 3, 4, 4), np.float32)),
    "too short": lambda path: np.save(path, np.ones((3, 4, 2), np.float32)),
    "missing": lambda path: path.unlink(),
}


class Globbed:
    """It lists its folders when it is made, as a user's would after they have deleted a file."""

    def __init__(self, *folders, step=lambda array: array):
        self.lists, self.step = [sorted(folder.glob("*.npy")) for folder in folders], step
        self.images, self.masks = self.lists[0], self.lists[-1]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return [self.step(np.load(paths[index])) for paths in self.lists]


def with_a_bug(array):
    return array[:1] if array.max() == BAD else array


def advises_removal(finding):
    return any("remove" in line for line in finding.help)


@needs_replay
@pytest.mark.parametrize("how", ["loader", "scan of the loader", "scan"])
@pytest.mark.parametrize("damage", [*DAMAGE, None])
@pytest.mark.parametrize("folders", [["images"], ["images", "masks"]], ids=["single", "pairs"])
def test_doing_what_the_help_says_gives_a_clean_run_and_costs_no_healthy_file(how, damage, folders, tmp_path):
    victim = [npy_files(tmp_path / name) for name in folders][-1][BAD]

    def make():
        return Globbed(*(tmp_path / name for name in folders), step=with_a_bug if damage is None else np.asarray)

    dataset = make()
    if damage:
        DAMAGE[damage](victim)
    healthy = set(tmp_path.rglob("*.npy")) - ({victim} if damage else set())
    report = scan(dataset if how == "scan" else DataLoader(dataset, 4), num_workers=0, progress=False)
    (finding,) = [error_of(dataset).finding] if how == "loader" else report.findings
    assert finding.index == BAD
    assert (finding.blame == "file") == (damage is not None)
    if advises_removal(finding):
        assert (finding.blame, len(folders)) == ("file", 1)
        os.remove(finding.file)
        dataset = make()
    else:
        dataset = exclude(dataset, report)
    rows = [sample for batch in SafeDataLoader(dataset, 4) for sample in zip(*batch)]
    assert [{int(field.max()) for field in row} for row in rows] == [{n} for n in range(24) if n != BAD]
    assert all(path.exists() for path in healthy)


def test_no_removal_is_advised_without_a_second_look(tmp_path):
    DAMAGE["truncated"](npy_files(tmp_path)[BAD])
    (finding,) = warnings_of(Globbed(tmp_path), mode="warn")
    assert (finding.blame, advises_removal(finding), finding.file[-7:]) == ("unconfirmed", False, "513.npy")


def test_a_shard_with_one_bad_record_is_not_to_be_removed(tmp_path):
    for shard in range(8):
        lines = ["{" if 3 * shard + row == BAD else "1" for row in range(3)]
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines))
    error = error_of(Made(24, lambda i: json.loads((tmp_path / f"{i // 3}.jsonl").read_text().split("\n")[i % 3])))
    assert (error.index, advises_removal(error.finding)) == (BAD, False)


def test_lists_that_differ_in_length_condemn_no_sample(tmp_path):
    npy_files(tmp_path / "images"), npy_files(tmp_path / "masks")[5].unlink()
    dataset = Globbed(tmp_path / "images", tmp_path / "masks")
    report = scan(dataset, num_workers=0, progress=False)
    (finding,) = report.findings
    assert (finding.file, finding.blame) == (None, "nothing")
    assert "dataset.images has 24 items, but dataset.masks has 23" in finding.help[0]
    assert "exclude(" not in str(report)
    with warned() as notices:
        assert len(exclude(dataset, report)) == 24
    assert "keeps 1 sample" in notices[0].problem


@pytest.mark.parametrize("replay", [None, True])
def test_source_does_not_outrank_evidence_about_a_mask(replay, tmp_path):
    images, masks = npy_files(tmp_path / "images"), npy_files(tmp_path / "masks")
    DAMAGE["truncated"](masks[BAD])
    dataset = Globbed(tmp_path / "images", tmp_path / "masks")
    (finding,) = warnings_of(dataset, mode="warn", replay=replay, source=images.__getitem__)
    assert (finding.file, finding.files) == (str(masks[BAD]), (str(images[BAD]), str(masks[BAD])))


@needs_replay
def test_a_bad_file_that_is_drawn_at_random_condemns_no_sample(tmp_path):
    paths, noises = npy_files(tmp_path / "clips"), npy_files(tmp_path / "noise", 6)
    DAMAGE["empty"](noises[2])
    dataset = Made(24, lambda i: np.load(paths[i]) + np.load(random.choice(noises)))
    random.seed(0)
    finding = error_of(dataset).finding
    assert (finding.file, finding.blame, advises_removal(finding)) == (str(noises[2]), "nothing", False)
    report = scan(dataset, num_workers=0, progress=False)
    with warned():
        assert report.findings and len(exclude(dataset, report)) == 24


def raising(error, at=BAD):
    def make(index):
        if index == at:
            raise error
        return index

    return Made(24, make)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "Input/output error"),
        TimeoutError(),
        ConnectionResetError(),
        urllib.error.HTTPError("http://127.0.0.1/a", 503, "busy", {}, None),
    ],
)
def test_a_transient_error_condemns_no_sample(error):
    (finding,) = warnings_of(raising(error), on_error="replace")
    assert (finding.blame, "often passes" in finding.help[0]) == ("nothing", True)


def test_exclude_keeps_a_sample_that_failed_once_and_loads_now(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log.jsonl"))
    dataset = Numbers(unreadable=[3, 7])
    warnings_of(dataset, on_error="replace")
    del dataset.faults[3]
    with warned():
        assert set(range(24)) - set(exclude(dataset, tmp_path / "log.jsonl").indices) == {7}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("CUDA error: device-side assert triggered", "CUDA_LAUNCH_BLOCKING"),
        ("Cannot re-initialize CUDA in forked subprocess", "spawn"),
        ("Couldn't open shared file mapping: <torch_1>, error code: <1455>", "page file"),
    ],
)
def test_a_fault_of_the_process_has_its_own_help(text, words):
    finding = error_of(raising(RuntimeError(text)), on_error="replace").finding
    assert (finding.blame, len(finding.help), words in finding.help[0]) == ("nothing", 1, True)


def test_a_full_page_file_is_named_where_workers_have_no_buffers(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("Couldn't open shared file mapping: <torch_1_2_3>, error code: <1455>")

    def full(worker):
        torch.UntypedStorage._share_fd_cpu_ = torch.UntypedStorage._share_filename_cpu_ = refuse

    monkeypatch.setattr("safeloader._workers.shared._memfd_create", lambda: None)
    error = error_of(Made(8, lambda i: torch.zeros(100_000)), num_workers=1, worker_init_fn=full)
    assert (error.index, "page file" in error.finding.help[0]) == (None, True)


@needs_replay
def test_a_header_that_asks_for_petabytes_is_the_files_fault(tmp_path):
    with open(npy_files(tmp_path)[BAD], "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**15,)})
    assert error_of(Globbed(tmp_path)).finding.blame == "file"
    assert warnings_of(Globbed(tmp_path), mode="warn")[0].action == "replaced"


def test_the_root_cause_is_stated_and_the_wrapper_is_raised(tmp_path):
    paths = npy_files(tmp_path)
    paths[BAD].unlink()

    def wrapping(index):
        try:
            return np.load(paths[index])
        except OSError as error:
            raise KeyError("step 2") from error

    error = error_of(Made(24, wrapping))
    assert isinstance(error, KeyError)
    assert (error.finding.cause, error.file) == ("FileNotFoundError", str(paths[BAD]))
    assert ("step 2" in error.finding.details[0], "does not exist" in error.finding.help[0]) == (True, True)


@needs_replay
def test_a_cut_list_of_files_says_so_and_keeps_the_likeliest(tmp_path):
    folders = [tmp_path / name for name in "abcde"]
    last = [npy_files(folder) for folder in folders][-1]
    finding = error_of(Made(24, lambda i: 1 / (int(Globbed(*folders)[i][0].max()) - BAD))).finding
    assert (finding.file, finding.files[0], len(finding.files)) == (None, str(last[BAD]), 3)
    assert "it reads 5 files" in finding.details[0]


def test_an_exif_rotation_explains_swapped_sides(tmp_path):
    for index in range(24):
        exif = Image.Exif()
        exif[0x0112] = 6 if index == BAD else 1
        Image.new("RGB", (12, 16) if index == BAD else (16, 12)).save(tmp_path / f"{index}.jpg", exif=exif)
    finding = error_of(Made(24, lambda i: np.array(Image.open(tmp_path / f"{i}.jpg")))).finding
    assert ("exif_transpose" in finding.help[0], advises_removal(finding)) == (True, False)


@needs_replay
def test_an_origin_describes_data_that_is_passed_by_keyword():
    class Crop:
        def __call__(self, *arguments, force=False, **data):
            return data["image"].reshape(4, 4)

    class Tiles(Made):
        def __getitem__(self, index):
            return Crop()(image=np.zeros(12 if index == BAD else 16))

    assert error_of(Tiles(24, None)).finding.origin.startswith("raised in Crop on float64[12]")


def test_a_custom_collates_failure_says_how_the_sample_differs():
    clips = [torch.rand(80, 2) if i == BAD else torch.rand(70 + i) for i in range(32)]
    finding = error_of(clips, batch_size=8, collate_fn=pad_sequence).finding
    assert ("[80, 2]" in str(finding), "scan(loader)" in str(finding)) == (True, True)


def test_what_cannot_be_pickled_for_a_spawned_worker_is_named():
    dataset = Numbers()
    dataset.steps = [abs, lambda x: x]
    error = error_of(dataset, num_workers=1, multiprocessing_context="spawn")
    assert (error.finding.check, error.index) == ("transfer", None)
    assert error.finding.problem.startswith("dataset.steps[1]")


def test_a_bare_scan_of_a_clean_detection_set_condemns_nothing():
    dataset = Made(100, lambda i: (torch.rand(3, *((12, 16) if i % 10 < 8 else (16, 12))), torch.rand(1 + i % 3, 4)))
    report = scan(dataset, num_workers=0, progress=False)
    assert {finding.blame for finding in report.findings} == {"nothing"}
    assert "sample[1] varies" in report.notes[-1]


def test_a_scan_notices_keys_that_a_few_samples_lack_under_a_custom_collate():
    targets = [{"id": i} if i == BAD else {"id": i, "boxes": torch.rand(1 + i % 3, 4)} for i in range(60)]
    (finding,) = scan(DataLoader(targets, 4, collate_fn=list), progress=False).findings
    assert (finding.index, finding.level, finding.field) == (BAD, "warning", "sample['boxes']")


def test_a_dataframe_is_no_dataset():
    with pytest.raises(TypeError, match="to_numpy"):
        scan(pytest.importorskip("pandas").DataFrame({"a": range(9)}))


def test_rows_that_differ_may_share_a_constant_array():
    ones = torch.ones(8)
    assert warnings_of(Made(32, lambda i: {"ids": [i] * 8, "mask": ones}), collate_fn=list) == []


class Mixture(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        info = get_worker_info()
        for step in range(160):
            draw = self.rng.random()
            if step % info.num_workers == info.id:
                yield draw


def test_a_stream_that_needs_one_seed_is_no_shared_rng():
    assert warnings_of(Mixture(), num_workers=2) == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_leaving_samples_out_of_an_ordered_pass_is_said_once(shuffle):
    findings = warnings_of(Numbers(unreadable=[1, 9, 17]), on_error="drop", shuffle=shuffle)
    assert sum("batch_indices" in str(finding) for finding in findings) == (not shuffle)


@needs_replay
def test_a_decoder_that_fails_on_something_else_condemns_no_file(tmp_path):
    paths = npy_files(tmp_path)
    finding = error_of(Made(24, lambda i: (np.load(paths[i]), json.loads("{" if i == BAD else "1")))).finding
    assert (finding.blame, advises_removal(finding)) == ("sample", False)


def test_of_two_files_that_are_read_and_then_decoded_the_right_one_is_named(tmp_path):
    images, masks = npy_files(tmp_path / "images"), npy_files(tmp_path / "masks")
    DAMAGE["truncated"](images[BAD])

    def pair(index):
        return [np.load(io.BytesIO(data)) for data in (images[index].read_bytes(), masks[index].read_bytes())]

    assert error_of(Made(24, pair)).file == warnings_of(Made(24, pair), mode="warn")[0].file == str(images[BAD])


@needs_replay
@pytest.mark.parametrize("read", ["a window", "one row of text", "an object array"])
def test_a_sound_file_that_is_read_in_the_wrong_way_is_not_condemned(read, tmp_path):
    paths = npy_files(tmp_path)
    for index, path in enumerate(paths):
        np.savetxt(path.with_suffix(".txt"), np.ones((1 if index == BAD else 2, 5)))
        np.savetxt(path.with_suffix(".dat"), np.ones((9, 5)))
    np.save(paths[BAD], np.array([{}], object))
    reads = {
        "a window": lambda i: np.loadtxt(paths[i].with_suffix(".dat"), max_rows=3 if i == BAD else 4),
        "one row of text": lambda i: np.loadtxt(paths[i].with_suffix(".txt"))[:, 1:],
        "an object array": lambda i: np.load(paths[i]),
    }
    finding = error_of(Made(24, reads[read])).finding
    assert (finding.index, finding.blame) == (BAD, "sample")


def test_a_random_failure_and_a_broken_rule_condemn_no_sample():
    random.seed(0)
    flaky = Made(200, lambda i: 1 / (random.random() > 0.04))
    for dataset, rule in ((flaky, None), (Numbers(), lambda sample: sample.shap)):
        report = scan(dataset, validate=rule, num_workers=0, progress=False)
        assert {finding.blame for finding in report.findings} == {"nothing"}
