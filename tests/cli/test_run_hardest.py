"""`safeloader run --track-samples`, on scripts that know nothing of safeloader."""

import re
import sys

import pytest

from examples import python, torchrun
from systems import needs_fork

TRAINING = """
import os, signal, sys, warnings, torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

warnings.simplefilter("ignore")

def two_clusters():
    torch.manual_seed(0)
    labels = torch.arange(128) // 64
    points = torch.randn(128, 4) + 4 * labels[:, None] - 2
    labels[[40, 77]] = 1 - labels[[40, 77]]
    return TensorDataset(points, labels)

def train(model, loader):
    loss = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        for points, labels in loader:
            optimizer.zero_grad()
            loss(model(points), labels).backward()
            optimizer.step()

def main():
    loader = DataLoader(two_clusters(), 16, shuffle=True)
    train(nn.Linear(4, 2), loader)
"""


def run(folder, ending, *flags, launch=python):
    (folder / "train.py").write_text(TRAINING + ending)
    return launch("-m", "safeloader", "run", *flags, "--track-samples", "train.py", cwd=folder)


def rankings(result):
    """The indices that are listed under each title."""
    found = re.findall(r"^safeloader: the hardest samples for (.*):\n((?:  .*\n)*)", result.stderr, re.MULTILINE)
    return {title: list(map(int, re.findall(r"^  sample (\d+)", lines, re.MULTILINE))) for title, lines in found}


INTERRUPTED = 0xC000013A if sys.platform == "win32" else 130


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(3)", 3), ("1 / 0", 1), ("signal.default_int_handler(signal.SIGINT, None)", INTERRUPTED)],
    ids=["exit", "exception", "interrupt"],
)
def test_the_hardest_are_printed_however_the_script_ends(ending, status, tmp_path):
    result = run(tmp_path, f"main()\nimport gc; gc.collect()\n{ending}", "--guard")
    [(title, indices)] = rankings(result).items()
    assert (result.returncode, title, len(indices), set(indices[:2])) == (status, "Linear", 10, {40, 77})
    assert result.stderr.endswith("safeloader: covered 1 loader and guarded 2 modules\n")


A_RANDOM_SPLIT = """
part, _ = torch.utils.data.random_split(two_clusters(), [127, 1])
train(nn.Linear(4, 2), DataLoader(part, 16, shuffle=True))
"""


def test_a_sample_of_a_split_is_named_in_the_whole_dataset_too(tmp_path):
    inner = re.findall(r"; it is index (\d+) of TensorDataset$", run(tmp_path, A_RANDOM_SPLIT).stderr, re.MULTILINE)
    assert set(inner[:2]) == {"40", "77"}


SEVERAL_MODELS = """
main()
unused = nn.Conv1d(1, 1, 1)
train(nn.Sequential(nn.Linear(4, 2)), DataLoader(two_clusters(), 16, shuffle=True, num_workers=1))
"""


def test_each_model_has_its_own_list_or_its_reason_and_no_guard_flag_is_needed(tmp_path):
    result = run(tmp_path, SEVERAL_MODELS)
    assert {title: set(indices[:2]) for title, indices in rankings(result).items()} == {
        "Linear (model 1 of 3)": {40, 77},
        "Conv1d (model 2 of 3)": set(),
        "Sequential (model 3 of 3)": {40, 77},
    }
    assert re.search(r"\(model 2 of 3\):\n  .*no training step", result.stderr)


RANKS = """
torch.distributed.init_process_group("gloo")
data = two_clusters()
loader = DataLoader(data, 16, sampler=DistributedSampler(data, shuffle=False))
train(nn.parallel.DistributedDataParallel(nn.Linear(4, 2)), loader)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_each_rank_prints_its_own_samples(tmp_path):
    found = rankings(run(tmp_path, RANKS, launch=torchrun))
    assert {title: indices[0] for title, indices in found.items()} == {"Linear on rank 0": 40, "Linear on rank 1": 77}


FORKED = """
import multiprocessing
process = multiprocessing.get_context("fork").Process(target=main)
process.start()
process.join()
"""


@needs_fork
def test_a_forked_process_prints_its_samples(tmp_path):
    assert set(rankings(run(tmp_path, FORKED))["Linear"][:2]) == {40, 77}


OWN_GUARD = """
import safeloader
model = nn.Linear(4, 2)
safeloader.guard(model)
train(model, DataLoader(two_clusters(), 16))
"""


@pytest.mark.parametrize(
    ("ending", "reason"),
    [(OWN_GUARD, "If the script calls guard itself"), ("main()\nos._exit(0)", "without running its exit handlers")],
    ids=["own guard", "killed"],
)
def test_the_command_says_why_no_process_has_printed_a_list(ending, reason, tmp_path):
    result = run(tmp_path, ending)
    assert rankings(result) == {}
    assert reason in result.stderr.splitlines()[-1]
