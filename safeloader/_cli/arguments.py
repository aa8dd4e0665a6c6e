"""The command line's grammar and help."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Sequence

from .._core.options import POLICIES
from .._core.text import clean
from .._core.version import VERSION
from . import demo, run, scan

_SCAN = """\
Load every sample once, go on past crashes and hangs, and report all that are bad.

TARGET is one of:
  data.py:name       a dataset or a DataLoader in a file, or a function that returns one
  package.data:name  the same in a module
  FOLDER             its .npy, .npz, .pt, HDF5 and image files, with no code needed

examples:
  safeloader scan images/ --html report.html
  safeloader scan data.py:make_dataset --schema "3xHxW" --json report.json
  safeloader scan images/train --against images/val
  torchrun --nproc-per-node 8 -m safeloader scan data.py:make_dataset --json report.json

exit status: 0 clean, 1 findings, 2 could not run"""

_RUN = """\
Run a Python script with the checks on every DataLoader that it makes, in its child processes too.
SAFELOADER_MODE (strict, warn or off) and SAFELOADER_LOG apply. The exit status is the script's.

examples:
  safeloader run train.py --epochs 3
  safeloader run --guard --on-error replace train.py
  SAFELOADER_MODE=warn safeloader run -m package.train
  torchrun --nproc-per-node 8 -m safeloader run train.py"""


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{clean(text, 40)!r} is not a whole number of at least {least}")
        return int(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("safeloader", description="Name the sample, file, transform or layer at fault.")
    parser.add_argument("--version", action="version", version=f"safeloader {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    raw = argparse.RawDescriptionHelpFormatter

    command = commands.add_parser("scan", help="check a whole dataset", description=_SCAN, formatter_class=raw)
    command.set_defaults(command=scan.main)
    option = command.add_argument
    option("target", metavar="TARGET", help="file.py:name, module:name or a folder")
    option("--schema", metavar="S", help="""one sample, as in "3xHxW" or '("3xHxW", "int[] in 0..9")'""")
    option("--against", metavar="T", help="another TARGET: report the samples that are in both")
    option("--workers", metavar="N", type=_at_least(0), help="default: the loader's, else one for each core, up to 8")
    option("--limit", metavar="N", type=_at_least(1), help="scan only the first N samples")
    option("--timeout", metavar="S", type=float, default=60, help="seconds that one sample may take (default: 60)")
    option("--retries", metavar="N", type=_at_least(0), help="further tries after a transient error (default: 0)")
    option("--ignore", metavar="ID", action="append", default=[], help="switch a check off, such as non-finite")
    option("--json", metavar="F", help="write the report that safeloader.exclude reads")
    option("--html", metavar="F", help="write a page with charts and thumbnails")

    command = commands.add_parser("run", help="check a script's loaders", description=_RUN, formatter_class=raw)
    command.set_defaults(command=run.main)
    command.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module, as with python -m")
    command.add_argument("--guard", action="store_true", help="guard each top-level model and loss module too")
    command.add_argument("--schema", help="a schema for the samples of every loader, as scan takes it")
    command.add_argument("--on-error", choices=POLICIES, help="what to do with a bad sample")
    command.add_argument("script", metavar="SCRIPT", help="the script to run")
    command.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed on to it")

    command = commands.add_parser("demo", help="show six failures, without and with safeloader")
    command.set_defaults(command=demo.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    options = _parser().parse_args(words)
    if words[0] == "run":  # argparse would drop a "--" that is meant for the script
        last = len(words) - len(options.arguments)  # an option's value may be the same word as the script
        options.arguments = words[max(n for n, word in enumerate(words[:last]) if word == options.script) + 1 :]
    try:
        return int(options.command(options))
    except (OSError, ValueError, TypeError, ImportError) as error:
        print(f"safeloader: {clean(str(error), 1200)}", file=sys.stderr)
    except KeyboardInterrupt:
        print("safeloader: interrupted", file=sys.stderr)
    except Exception as error:
        scan.show_failure(error)
    return 2
