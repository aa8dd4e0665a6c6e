import json
import pathlib

import pytest

from examples import python, torchrun
from systems import needs_signals

SCRIPT = pathlib.Path(__file__).with_name("killed_script.py")
SAVED_AFTER = 3  # steps of epoch 1


def batches(path, epoch):
    steps = [json.loads(line) for line in path.read_text().splitlines()]
    return [samples for number, samples in steps if number == epoch]


@needs_signals
@pytest.mark.parametrize(("launch", "ranks"), [(python, 1), (torchrun, 2)], ids=["alone", "two ranks"])
def test_after_sigkill_each_remaining_sample_is_seen_once(launch, ranks, tmp_path):
    killed = launch(SCRIPT, tmp_path)
    assert killed.returncode == -9 or "SIGKILL" in killed.stderr, killed.stderr
    result = launch(SCRIPT, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "SafeLoaderWarning" not in result.stderr
    interrupted_epoch = []
    next_epoch = []
    for rank in range(ranks):
        before = batches(tmp_path / f"killed-{rank}.jsonl", epoch=1)
        after = batches(tmp_path / f"resumed-{rank}.jsonl", epoch=1)
        assert after[:2] == before[SAVED_AFTER:]
        interrupted_epoch += before[:SAVED_AFTER] + after
        next_epoch += batches(tmp_path / f"resumed-{rank}.jsonl", epoch=2)
    for epoch in (interrupted_epoch, next_epoch):
        assert sorted(sample for batch in epoch for sample in batch) == list(range(48))
