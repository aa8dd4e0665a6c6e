"""The Python examples run, and the text block after one shows lines that it really prints or raises."""

import gzip
import pathlib
import re
import runpy
import warnings

import pytest
import torch
from torch import nn

import safeloader
from examples import Made, warned
from recipe_data import CLEAN, DIRT, FAULTY_PIPELINES, clean_data
from safeloader import Finding, SafeLoaderError, SchemaError
from safeloader._checks import table
from safeloader._cli.arguments import main
from safeloader._core.checks import Check
from safeloader._guard import table as guard_table
from safeloader._loader.options import NAMES
from scenarios import SCENARIOS, message

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
CHECKS_PAGE = (ROOT / "docs" / "reference" / "checks.md").read_text("utf-8")
with_present_table = runpy.run_path(str(ROOT / "docs" / "write_table_of_checks.py"))["with_present_table"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given_names():
    return {
        "torch": torch,
        "nn": nn,
        "model": nn.Conv2d(3, 8, 3),
        "dataset": Made(100, lambda i: (torch.rand(3, 32, 32), i % 10)),
        "damaged": Made(100, lambda i: (torch.rand(1 if i == 2 else 3, 32, 32), i % 10)),
        **clean_data(),
    }


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples(page, capsys):
    names = given_names()
    for code, shown in EXAMPLE.findall(page.read_text("utf-8")):
        with warned():
            try:
                exec(code, names)
                output = capsys.readouterr().out
            except (SafeLoaderError, SchemaError) as error:
                output = f"{type(error).__name__}: {error}"
                assert shown, output
        assert set(shown.splitlines()) <= set(output.splitlines())


def run_recipe(name, samples):
    names = {**given_names(), **{each: getattr(safeloader, each) for each in ("SafeDataLoader", "wrap", "kinds")}}
    recipes = EXAMPLE.findall((ROOT / "docs" / "recipes.md").read_text("utf-8"))
    exec(next(code for code, _ in recipes if f"({name}, " in code), {**names, name: samples})


@pytest.mark.parametrize("name", CLEAN)
def test_each_recipe_is_quiet_on_clean_data(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", safeloader.SafeLoaderWarning)
        run_recipe(name, clean_data()[name])


@pytest.mark.parametrize(("name", "make", "words"), FAULTY_PIPELINES, ids=[each[2] for each in FAULTY_PIPELINES])
def test_each_recipe_warns_of_its_faulty_pipelines(name, make, words):
    with pytest.warns(safeloader.SafeLoaderWarning, match=words):
        run_recipe(name, [make() for _ in range(64)])


@pytest.mark.parametrize(("name", "dirt"), [(name, each) for name in DIRT for each in range(len(DIRT[name]))])
def test_each_recipe_catches_its_dirt(name, dirt):
    samples = clean_data()[name]
    samples[5] = DIRT[name][dirt]
    with pytest.raises(SafeLoaderError) as caught:
        run_recipe(name, samples)
    assert caught.value.index == 5


def test_the_before_and_after_are_the_demos(capsys):
    main(["demo"])
    printed = capsys.readouterr().out
    before, after, note = re.findall(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    assert all(line in printed for line in (before + after + note).splitlines())


def test_the_table_of_checks_is_that_of_the_code():
    assert with_present_table(CHECKS_PAGE) == CHECKS_PAGE, (
        "the table in docs/reference/checks.md is stale: run make docs"
    )


def test_a_new_row_gets_into_the_table_of_checks_without_a_section(monkeypatch):
    row = Check("new", "warning", "sample", lambda sample, options: [], "A text is empty.")
    monkeypatch.setattr(table, "TABLE", (*table.TABLE, row))
    assert "\n| `new` | the loader, `scan` | warning | A text is empty. |\n" in with_present_table(CHECKS_PAGE)


def test_each_section_is_of_a_check_and_has_a_scenario():
    sections = set(re.findall(r"^## (.*)", CHECKS_PAGE, re.MULTILINE))
    assert sections == set(SCENARIOS)
    assert sections <= {check.id for check in (*table.scan_checks(), *guard_table.TABLE)}


@pytest.mark.parametrize("check", SCENARIOS)
def test_each_check_is_shown_with_its_real_message(check):
    section = CHECKS_PAGE.split(f"\n## {check}\n")[1]
    assert section.split("```text\n")[1].split("\n```")[0] == message(check)


def test_each_field_of_a_finding_is_described():
    text = (ROOT / "docs" / "reference" / "formats.md").read_text("utf-8")
    assert [name for name in Finding.__dataclass_fields__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", re.sub(r"`[^`]*`", "", page.read_text("utf-8"))):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(",", "").replace(" ", "-") for heading in headings]


def test_each_public_name_and_option_is_described():
    text = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
    assert [name for name in (*safeloader.__all__, *NAMES) if f"`{name}" not in text] == []


def test_the_script_of_the_readmes_picture_draws_one(tmp_path):
    image = pytest.importorskip("PIL.Image")
    runpy.run_path(str(ROOT / "docs" / "draw_readme_picture.py"))["draw"](tmp_path / "show.png")
    with image.open(tmp_path / "show.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(1 << 24)}
    assert (180, 60, 50) in colours  # the roof, with Normalize undone


def test_the_script_of_the_hardest_samples_draws_the_one_with_a_wrong_label(tmp_path):
    pytest.importorskip("PIL.Image")
    labels = torch.tensor([0, 1] * 512, dtype=torch.uint8)
    images = 255 * torch.stack([labels, 1 - labels], 1).repeat_interleave(28 * 14, 1)
    labels[77] = 0
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.numpy().tobytes()))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.numpy().tobytes()))
    script = runpy.run_path(str(ROOT / "docs" / "draw_hardest_picture.py"))
    script["draw"](script["FashionMNIST"](tmp_path), tmp_path / "hardest.html")
    assert re.findall(r"sample (\d+)", (tmp_path / "hardest.html").read_text("utf-8"))[0] == "77"
