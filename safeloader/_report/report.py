"""`Report`."""

from __future__ import annotations

import os

from . import html, stored, summary
from .data import ReportData


class Report(ReportData):
    """What `scan` found. `str()` is the summary, and a notebook shows the HTML page.

    `schema` is the one that most samples fit, or None if none loaded. `stopped` says why a scan is partial.
    """

    __module__ = "safeloader"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file, which `load` and `exclude` read, or an `.html` page. A file is replaced only whole.

        The page shows pictures and values of samples, and the JSON holds none.
        """
        extension = os.path.splitext(path)[1].lower()
        if extension not in (".json", ".html", ".htm"):
            raise ValueError(f"a report is saved as .json or .html, and {os.fspath(path)!r} is neither")
        stored.write_atomically(path, stored.to_json(self) if extension == ".json" else html.page(self))
        if extension == ".json":
            self.path = os.fspath(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a JSON report, or the findings of a `SAFELOADER_LOG`. Raises `ValueError` for anything else."""
        return cls(**stored.read(path).contents, path=os.fspath(path))

    def __str__(self) -> str:
        return summary.text(self)

    def __repr__(self) -> str:
        return f"<Report: {summary.verdict(self)}>"

    def _repr_html_(self) -> str:
        return html.fragment(self)
