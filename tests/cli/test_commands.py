import contextlib
import io
import json
import os

import pytest

from examples import npy_files, python, torchrun
from safeloader import Report
from safeloader._cli.arguments import main
from systems import needs_signals

DATA = """
from examples import Numbers

clean = Numbers(300)


def make():
    return Numbers(300, unreadable=[3, 290], odd=[100, 200], crash=[250])


def failing():
    raise KeyError("config")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my_data.py").write_text(DATA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_demo_needs_no_optional_package(tmp_path):
    hide = "import sys; sys.modules.update(dict.fromkeys(['PIL', 'h5py', 'pandas', 'torchvision', 'tqdm']))"
    code = f"{hide}; sys.argv[1:] = ['demo']; import runpy; runpy.run_module('safeloader', run_name='__main__')"
    result = python("-c", code, cwd=tmp_path, PYTHONIOENCODING="ascii", SAFELOADER_MODE="off")
    assert result.returncode == 0
    assert result.stdout.count("With DataLoader") == result.stdout.count("Error: sample") + 2 == 6
    for words in ("stack expects", "as 32 channels", "self.x[i]", "0141.npy", "return 911", "r913.npy", "0193.npy"):
        assert words in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["my_data.py:clean"], 0, "no findings in 300 samples"),
        (["my_data:make", "--workers", "1"], 1, "5 of 300 samples are bad"),
        (["my_data:clean", "--schema", "3 in 0..298"], 1, "sample 299"),
        (["my_data:clean", "--schema", "('3', int)", "--limit", "5"], 1, "sequence of 2 fields"),
        (["my_data:clean", "--schema", "CHW"], 2, "CxHxW"),
        (["my_data.py:mkae"], 2, "did you mean 'make'"),
        (["my_data.py:failing"], 2, 'raise KeyError("config")'),
        (["my_data.py"], 2, "file.py:name"),
        (["other.py:make"], 2, "no file other.py"),
        (["other:make"], 2, "no module other"),
        (["my_data:__doc__"], 2, "scan takes"),
        (["my_data:clean", "--json", "missing/report.json"], 2, "cannot be written"),
    ],
)
def test_scan_statuses(arguments, status, words, project, capsys):
    assert main(["scan", *arguments]) == status
    assert words in "".join(capsys.readouterr())


def test_scan_a_folder_on_an_ascii_console(tmp_path):
    npy_files(tmp_path / "données")[2].write_bytes(b"")
    arguments = ("scan", "données", "--json", "report.json", "--html", "report.html")
    result = python("-m", "safeloader", *arguments, cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert result.returncode == 1
    assert "safeloader.exclude(dataset, 'report.json')" in result.stdout
    assert Report.load(tmp_path / "report.json").findings[0].file == os.path.join("données", "item_502.npy")
    assert "données" in (tmp_path / "report.html").read_text("utf-8")


def test_ranks_share_a_scan_and_write_one_report(project):
    result = torchrun("-m", "safeloader", "scan", "my_data.py:make", "--json", "report.json", cwd=project)
    report = json.loads((project / "report.json").read_text())
    assert (report["scanned"], report["bad_indices"]) == (300, [3, 100, 200, 250, 290])
    assert result.stdout.count("Scanned") == 1


SCRIPT = """
import sys

assert "torch" not in sys.modules or __name__ != "__main__"
import torch
from torch.utils.data import DataLoader


class Data:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.zeros(5 if index == 9 else 3)


def train(rank):
    list(DataLoader(Data(), 4, num_workers=1, multiprocessing_context="spawn"))


if __name__ == "__main__":
    list(DataLoader(range(4)))
    print(sys.argv[1:])
    torch.multiprocessing.spawn(train) if "--spawn" in sys.argv else list(DataLoader(Data(), 4))
"""


def test_run_covers_the_loaders_of_child_processes(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = python("-m", "safeloader", "run", "train.py", "--spawn", "-h", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "['--spawn', '-h']\n")
    assert "sample 9 has shape [5]" in result.stderr
    assert "covered 2 loaders" in result.stderr


def test_run_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = torchrun("-m", "safeloader", "run", "train.py", cwd=tmp_path, SAFELOADER_MODE="warn", SAFELOADER_LOG="log")
    assert result.returncode == 0
    assert result.stderr.count("covered 2 loaders") == 2
    assert sorted(json.loads(line)["rank"] for line in (tmp_path / "log").read_text().splitlines()) == [0, 1]


def test_run_passes_the_status_on_and_says_if_nothing_was_covered(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(7)")
    result = python("-m", "safeloader", "run", "train.py", cwd=tmp_path)
    assert result.returncode == 7
    assert "covered 0 loaders" in result.stderr


UNEDITED = """
import torch
from torch import nn
samples = [(torch.rand(5 if i == 9 else 6), 17 if i == 45 else 0) for i in range(64)]
loader = torch.utils.data.DataLoader(samples, 8)
model, loss = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)), nn.CrossEntropyLoss()
for x, y in loader:
    loss(model(x), y).backward()
"""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--guard", "--on-error", "drop"], ["sample 9 has shape", "sample 45 has the value 17", "guarded 2 modules"]),
        (["--schema", "('N', 'int[] in 0..3')", "--on-error=replace"], ["sample 45 has the value 17, expected"]),
        (["--schema", "CHW"], ["CxHxW"]),
    ],
)
def test_run_takes_a_guard_a_schema_and_a_policy(flags, words, tmp_path):
    (tmp_path / "train.py").write_text(UNEDITED)
    result = python("-m", "safeloader", "run", *flags, "train.py", cwd=tmp_path)
    assert [each for each in words if each not in result.stderr] == []


MODELS = """
import copy, gc, torch
from torch import nn

class Learner(nn.Linear):
    def parameters(self):
        return [self.weight, self.bias]

class Compiled(nn.Linear):
    def forward(self, x):
        return nn.ReLU()(super().forward(x))

gc.get_objects = None
loader = torch.utils.data.DataLoader(torch.rand(16, 9, 4), 8)
next(iter(loader))
learner, compiled = Learner(4, 2), torch.compile(Compiled(4, 2), fullgraph=True, backend="eager")
for _ in range(3):
    for x in loader:
        learner(x).sum().backward()
        compiled(x)
rnn = copy.deepcopy(nn.GRU(4, 2))
for x in loader:
    rnn(x)
"""


def test_run_guards_models_that_are_made_later_without_a_search(tmp_path):
    (tmp_path / "train.py").write_text(MODELS)
    result = python("-m", "safeloader", "run", "--guard", "train.py", cwd=tmp_path)
    assert "BatchAxisError: GRU reads the batch of 8 samples as time steps" in result.stderr
    assert "guarded 3 modules" in result.stderr


OWN_ENDS = """
import faulthandler, os, signal, time, torch

def on_signal(number, frame):
    got.append(number)

got, numbers = [], (signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1)
for number in numbers:
    signal.signal(number, on_signal)
loader = torch.utils.data.DataLoader(torch.rand(16, 4), 8)
loader.mode, loader.source, loader.indices = "train", "coco", [7]
model = torch.nn.Linear(4, 2)
for x in loader:
    model(x)
assert (loader.mode, loader.source, loader.indices) == ("train", "coco", [7])
assert not faulthandler.is_enabled()
for number in numbers:
    assert signal.getsignal(number) is on_signal
    if number == signal.SIGQUIT and any(map(os.isatty, (0, 1, 2))):
        continue
    os.kill(os.getppid(), number)
    for _ in range(6000):
        if number in got:
            break
        time.sleep(0.01)
    assert number in got
"""


@needs_signals
def test_run_leaves_the_script_its_attributes_and_signals(tmp_path):
    (tmp_path / "train.py").write_text(OWN_ENDS)
    result = python("-m", "safeloader", "run", "--guard", "train.py", cwd=tmp_path, PYTHONFAULTHANDLER="")
    assert (result.returncode, result.stderr) == (0, "safeloader: covered 1 loader and guarded 1 module\n")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["my_data.py:clean", "--count", "12"], 0, "12 of the 300 samples"),
        (["my_data:make", "--indices", "3", "7", "--steps"], 0, "failed: "),
        (["my_data:clean", "--png", "missing/out.png"], 2, "the picture cannot be written"),
        (["my_data.py"], 2, "file.py:name"),
    ],
)
def test_show_statuses(arguments, status, words, project, capsys):
    assert main(["show", *arguments]) == status
    assert words in "".join(capsys.readouterr())


def test_show_a_folder(project, capsys):
    npy_files(project / "arrays", shape=(3, 32, 32))
    assert main(["show", "arrays", "--indices", "2", "--html", "out.html", "--png", "out.png"]) == 0
    printed = capsys.readouterr().out
    for words in ("item_502.npy", "float32[3, 32, 32]  all 2", "Wrote out.html", "Wrote out.png"):
        assert words in printed
    assert "<img" in (project / "out.html").read_text("utf-8")
    assert (project / "out.png").read_bytes().startswith(b"\x89PNG")


def test_show_writes_its_files_although_the_pipe_is_closed(project):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with contextlib.redirect_stdout(ClosedPipe()):
        assert main(["show", "my_data:clean", "--html", "out.html", "--png", "out.png"]) == 2
    assert "sample 0" in (project / "out.html").read_text("utf-8")
    assert (project / "out.png").read_bytes().startswith(b"\x89PNG")


def test_profile_prints_the_stages_of_a_loader_and_refuses_a_dataset(project, capsys):
    (project / "slow.py").write_text("import torch\nloader = torch.utils.data.DataLoader(range(99), 9)")
    assert main(["profile", "slow.py:loader", "--seconds", "0.5"]) == 0
    assert "One sample takes" in capsys.readouterr().out
    assert main(["profile", "my_data.py:clean"]) == 2
    assert "takes a DataLoader" in capsys.readouterr().err
