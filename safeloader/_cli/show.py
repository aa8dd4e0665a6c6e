"""`safeloader show` prints some samples of a loader, a dataset or a folder, and writes their page or picture."""

from __future__ import annotations

import argparse
import pathlib

from .._core.text import clean
from .._scan.folders import Folder
from .inputs import check_writable, find_data, read_schema


def main(options: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from .._show import api  # `safeloader run` trains in this process, and training does not import it.

    schema = read_schema(options.schema)
    outputs = [(options.html, api.html_bytes, "the page"), (options.png, api.png_bytes, "the picture")]
    outputs = [output for output in outputs if output[0]]
    for path, _, what in outputs:
        check_writable(path, what)

    data = find_data(options.target)
    if data is options.target:
        data = Folder(data)
    view = api.show(data, options.indices, count=options.count, steps=options.steps, schema=schema)

    try:  # The files come first, since printing fails once a reader such as `head` has closed the pipe.
        for path, content_of, _ in outputs:
            pathlib.Path(path).write_bytes(content_of(view))
    finally:
        print(view, flush=True)
    for path, _, _ in outputs:
        print(f"Wrote {clean(path)}", flush=True)
    return 0
