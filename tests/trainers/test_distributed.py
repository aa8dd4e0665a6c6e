import json
import pathlib

from examples import torchrun

BAD = {0, 2, 4, 6, 20}


def test_ranks_stay_in_step_when_only_one_has_bad_samples(tmp_path):
    result = torchrun(pathlib.Path(__file__).with_name("ddp_script.py"), tmp_path, SAFELOADER_LOG=str(tmp_path / "log"))
    assert result.returncode == 0, result.stderr
    for rank in (0, 1):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results.pop("guard") == "batch-as-channels"
        assert len(results) == 6
        for steps in results.values():
            assert len(steps) == 6
            assert {index for step in steps for index in step} == set(range(rank, 48, 2)) - BAD
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert sorted((line["rank"], line["index"]) for line in lines if line["dataset"]) == sorted(
        [(0, i) for i in BAD] * 6
    )


def test_under_lightning_and_accelerate_both_ranks_resume_from_the_state_of_rank_0(tmp_path):
    result = torchrun(pathlib.Path(__file__).with_name("two_rank_resume_script.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    assert "SafeLoaderWarning" not in result.stderr
    for rank in (0, 1):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(results) == 4
        for name, (remaining, resumed) in results.items():
            assert remaining
            assert resumed == remaining, (rank, name)
