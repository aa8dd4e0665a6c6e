"""The function in docs/reference/labels.md that joins the ranks' scores, with a stand-in for the second rank."""

import pathlib
import re
from types import SimpleNamespace

import torch.distributed as dist

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "reference" / "labels.md"


def test_a_score_counts_as_often_as_its_rank_has_seen_the_sample(monkeypatch):
    def gather(of_ranks, mine):
        of_ranks[:] = [mine, [(0, 1.0, 9), (2, 2.0, 1)]]

    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_gather_object", gather)
    findings = [SimpleNamespace(index=0, score=9.0, seen=1), SimpleNamespace(index=1, score=3.0, seen=4)]
    handle = SimpleNamespace(hardest=lambda n: findings[:n])

    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], names)
    assert names["hardest_of_all_ranks"](handle, range(3)) == [1, 2, 0]
