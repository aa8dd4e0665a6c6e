import pytest

from ranks import two_ranks
from systems import needs_linux

EXPECTED = {
    "duplicate": [["duplicate-ranks"]] * 2,
    "duplicate stream": [["duplicate-ranks"]] * 2,
    "uneven": [[], ["uneven-ranks"]],
    "uneven with buffers": [[], ["uneven-ranks"]],
    **dict.fromkeys(("sampler", "own shards", "join", "least", "not wrapped"), [[], []]),  # noqa: RUF024
}


@needs_linux
@pytest.mark.parametrize("program", EXPECTED)
def test_two_ranks(program):
    assert [[finding.check for finding in findings] for findings in two_ranks(program)] == EXPECTED[program]
