"""The public `Report`, which `scan` returns."""

from __future__ import annotations

import os

from . import html, stored, summary
from .data import ReportData


class Report(ReportData):
    """What `scan` found. `str()` is the summary, and a notebook shows the HTML page.

    Attributes:
        findings (list[Finding]): All that was found.
        bad_indices (list[Any]): The index of every sample that a finding names, each once.
        schema (Schema | None): The schema that most samples fit, or None if none loaded.
        total (int | None): How many samples the dataset has, or None if that is not known.
        scanned (int): How many samples were scanned.
        partial (bool): True if some samples were not scanned.
        stopped (str | None): Why the scan is partial.
        notes (list[str]): The summary's notes, such as what could not be checked.
        remarks (list[str]): Sentences on outliers, which may well be right.
    """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file, which `load` and `exclude` read, or an `.html` page. A file is replaced only whole.

        The page shows pictures and values of samples, and the JSON holds none.
        """
        extension = os.path.splitext(path)[1].lower()
        if extension == ".json":
            stored.write_atomically(path, stored.to_json(self))
            self.path = os.fspath(path)
        elif extension in (".html", ".htm"):
            stored.write_atomically(path, html.page(self))
        else:
            raise ValueError(f"a report is saved as .json or .html, and {os.fspath(path)!r} is neither")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a JSON report, or the findings of a `SAFELOADER_LOG`. Raises `ValueError` for anything else."""
        report = cls(**vars(stored.read(path).report))
        report.path = os.fspath(path)
        return report

    def __str__(self) -> str:
        return summary.text(self)

    def __repr__(self) -> str:
        return f"<Report: {summary.overview(self)}>"

    def _repr_html_(self) -> str:
        return html.fragment(self)
