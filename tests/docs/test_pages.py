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
from safeloader._guard.samples import ranking
from scenarios import SCENARIOS, message

ROOT = pathlib.Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
TASK_PAGES = sorted(page for page in (ROOT / "docs").glob("*.md") if page.stem not in ("architecture", "performance"))
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
CHECKS_PAGE = (ROOT / "docs" / "reference" / "checks.md").read_text("utf-8")
with_present_table = runpy.run_path(str(ROOT / "docs" / "write_table_of_checks.py"))["with_present_table"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def given_names():
    return {
        "torch": torch,
        "nn": nn,
        "model": nn.Conv2d(3, 8, 3),
        "dataset": Made(100, lambda i: (torch.rand(3, 32, 32), i % 10)),
        "damaged": Made(100, lambda i: (torch.rand(1 if i == 2 else 3, 32, 32), i % 10)),
        **clean_data(),
    }


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=name_of)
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


@pytest.mark.parametrize("page", TASK_PAGES, ids=name_of)
def test_each_task_page_opens_with_an_example(page):
    introduction, code, *_ = page.read_text("utf-8").split("```")
    assert code.startswith("python\n")
    assert len(introduction.split()) <= 100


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


def test_the_readmes_messages_are_the_demos(capsys):
    main(["demo"])
    printed = capsys.readouterr().out
    lines = "".join(re.findall(r"```text\n(.*?)```", README.read_text("utf-8"), re.DOTALL)).splitlines()
    assert lines
    assert [line for line in lines if line not in printed] == []


def test_the_table_of_checks_is_that_of_the_code():
    assert with_present_table(CHECKS_PAGE) == CHECKS_PAGE, (
        "the table in docs/reference/checks.md is stale: run make docs"
    )


def test_a_new_row_gets_into_the_table_of_checks_before_it_has_an_entry(monkeypatch):
    row = Check("new", "warning", "sample", lambda sample, options: [], "A text is empty.")
    monkeypatch.setattr(table, "TABLE", (*table.TABLE, row))
    assert "\n| `new` | the loader, `scan` | warning | A text is empty. |\n" in with_present_table(CHECKS_PAGE)


def test_each_check_has_one_entry_and_a_scenario():
    ids = {check.id for check in (*table.scan_checks(), *guard_table.TABLE)} | {ranking.CHECK}
    assert sorted(re.findall(r"^### (.*)", CHECKS_PAGE, re.MULTILINE)) == sorted(ids)
    assert set(SCENARIOS) == ids


def entry_of(check):
    return CHECKS_PAGE.split(f"\n### {check}\n")[1].split("\n##")[0]


@pytest.mark.parametrize("check", SCENARIOS)
def test_each_entry_gives_the_meaning_the_fix_and_how_to_turn_it_off(check):
    meaning, _, fix, how_to_turn_off, *_ = entry_of(check).strip().split("\n\n")
    assert "Level:" in meaning
    assert fix.startswith("**Fix.** ")
    assert how_to_turn_off.startswith("**Turn off.** ")
    if check != ranking.CHECK:
        assert f'`ignore="{check}"`' in how_to_turn_off


@pytest.mark.parametrize("check", SCENARIOS)
def test_each_check_is_shown_with_its_real_message(check):
    assert entry_of(check).split("```text\n")[1].split("\n```")[0] == message(check)


def test_each_field_of_a_finding_is_described():
    text = (ROOT / "docs" / "reference" / "formats.md").read_text("utf-8")
    assert [name for name in Finding.__dataclass_fields__ if f"`{name}`" not in text] == []


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, *(page for page in ROOT.glob("*.md") if page != README)], ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", page.read_text("utf-8"))):
        if "://" in path:
            continue
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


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
