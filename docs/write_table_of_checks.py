"""Writes the table at the top of checks.md from the rows of the two tables of checks. `make docs` runs it."""

import pathlib

from safeloader._checks import table as data_table
from safeloader._core.checks import Check
from safeloader._guard import table as guard_table

PAGE = pathlib.Path(__file__).parent / "reference" / "checks.md"
START = "<!-- `make docs` writes this table from the rows in the code. -->\n"
END = "<!-- End of the written table. -->\n"


def with_present_table(page: str) -> str:
    """Return the text of the page, with the table between its two markers written anew."""
    before, rest = page.split(START)
    _, after = rest.split(END)
    lines = ["| Check | Pass its id to | Level | Meaning |", "|---|---|---|---|"]
    for check, receivers in _receivers_by_check().items():
        lines.append(f"| {_name(check, page)} | {', '.join(receivers)} | {check.level} | {check.summary} |")
    table = "\n".join(lines)
    return f"{before}{START}\n{table}\n\n{END}{after}"


def _receivers_by_check() -> dict[Check, list[str]]:
    """Return every row, with what runs it and takes its id in `ignore=`."""
    of_scan = tuple(check for check in data_table.scan_checks() if check.id not in data_table.LOADER_ONLY)
    tables = {"the loader": data_table.TABLE, "`scan`": of_scan, "`guard`": guard_table.TABLE}
    receivers: dict[Check, list[str]] = {}
    for receiver, checks in tables.items():
        for check in checks:
            receivers.setdefault(check, []).append(receiver)
    return receivers


def _name(check: Check, page: str) -> str:
    """Return the check's id, as a link if the page has an entry for it."""
    if f"\n### {check.id}\n" in page:
        return f"[`{check.id}`](#{check.id})"
    return f"`{check.id}`"


if __name__ == "__main__":
    PAGE.write_text(with_present_table(PAGE.read_text("utf-8")), "utf-8", newline="\n")
