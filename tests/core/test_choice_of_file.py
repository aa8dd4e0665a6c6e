"""The choice of a sample's file, from evidence in the order in which it is found."""

import pytest

from safeloader import Finding
from safeloader._core.evidence import Evidence, Source, choose_file, with_listed_file

A, B, C, D = map(Source, "abcd")
FIRST, SECOND = Source("z", "1"), Source("z", "2")
FINDING = Finding("load", index=7)

# The evidence, and then the file, member, kind of evidence and list of files that it leads to.
CHOICES = {
    "nothing was read": ([Evidence("opened")], (None, None, None, "")),
    "the only file": ([Evidence("opened", read=[A])], ("a", None, "opened", "a")),
    "the only member": ([Evidence("replay", read=[FIRST])], ("z", "1", "replay", "z")),
    "two members of one file": ([Evidence("replay", read=[FIRST, SECOND])], ("z", None, "replay", "z")),
    "two files": ([Evidence("opened", read=[A, B])], (None, None, None, "ab")),
    "a file that was merely read": ([Evidence(read=[A])], (None, None, None, "a")),
    "the file at fault comes first": ([Evidence("odd", B, [A, B])], ("b", None, "odd", "ba")),
    "three are listed": ([Evidence("odd", D, [A, B, C, D])], ("d", None, "odd", "dab")),
    "weak evidence changes no choice": (
        [Evidence("sample", FIRST), Evidence("replay", read=[A]), Evidence(read=[B])],
        ("z", "1", "sample", "z"),
    ),
    "a replay narrows a file to its member": (
        [Evidence("decoding", Source("z")), Evidence("decoding", FIRST)],
        ("z", "1", "decoding", "z"),
    ),
    "a listing outranks weak evidence": (
        [Evidence("replay", FIRST), Evidence("folder", A)],
        ("a", None, "folder", "az"),
    ),
    "a listing gives way to a bad mask": ([Evidence("odd", B), Evidence("folder", A)], ("b", None, "odd", "ab")),
    "a listing keeps the member": (
        [Evidence("odd", FIRST), Evidence("source", Source("z"))],
        ("z", "1", "source", "z"),
    ),
    "a listing keeps an exception": ([Evidence("exception", A), Evidence("folder", A)], ("a", None, "exception", "a")),
    "a listing has another path": ([Evidence("odd", B), Evidence("folder", A, alias="b")], ("a", None, "folder", "a")),
    "source= outranks a folder": ([Evidence("folder", A), Evidence("source", B)], ("b", None, "source", "ba")),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_choice(name):
    pieces, expected = CHOICES[name]
    finding = FINDING
    for evidence in pieces:
        finding = choose_file(finding, evidence)
    assert (finding.file, finding.member, finding.evidence, "".join(finding.files)) == expected


def test_a_failed_load_lists_the_files_that_it_read_last():
    finding = choose_file(FINDING, Evidence(read=[A, B, C, D]), load_failed=True)
    assert finding.files == ("d", "c", "b")
    assert finding.details == ("it reads 4 files, of which the likeliest 3 are listed",)


def test_several_members_of_the_one_file_are_named():
    assert choose_file(FINDING, Evidence("replay", read=[FIRST, SECOND])).details == ("it reads 1, 2",)


def test_the_blame_of_one_file_does_not_pass_to_another():
    proven = Finding("load", file="a", files=("a",), evidence="folder", blame="file")
    assert with_listed_file(proven, "b", "source").blame == "sample"
    assert with_listed_file(proven, "./a", "source").blame == "file"
