"""The `safeloader` command: its grammar, its help, and the exit status for each failure."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Sequence

from .._core.errors import OriginalError
from .._core.options import POLICIES
from .._core.text import clean
from .._core.version import VERSION
from . import demo, profile, run, scan, show
from .inputs import UsersCodeFailed

_SCAN = """\
Load every sample once, go on past crashes and hangs, and report all that are bad.

TARGET is one of:
  data.py:name       a dataset or a DataLoader in a file, or a function that returns one
  package.data:name  the same in a module
  FOLDER             its .npy, .npz, .pt, HDF5, image, audio and NIfTI files, with no code needed

examples:
  safeloader scan images/ --html report.html
  safeloader scan data.py:make_dataset --schema "3xHxW" --json report.json
  safeloader scan images/train --against images/val --duplicates
  torchrun --nproc-per-node 8 -m safeloader scan data.py:make_dataset --json report.json

exit status: 0 clean, 1 findings, 2 could not run"""

_SHOW = """\
Show some samples as the model gets them: the numbers and the text here, and the pictures in a file.

TARGET is a loader, a dataset or a folder, named as for scan.

examples:
  safeloader show data.py:loader --html batch.html
  safeloader show data.py:make_dataset --indices 4711 12 --steps --png steps.png
  safeloader show images/ --count 16 --html images.html

exit status: 0 shown, 2 could not run"""

_PROFILE = """\
Say where a loader's time goes, which samples are slowest, and how fast it is with other numbers of workers.

TARGET is a DataLoader, or a function that returns one, as file.py:name or package.module:name.

examples:
  safeloader profile data.py:loader
  safeloader profile data.py:make_loader --seconds 60

exit status: 0 measured, 2 could not run or nothing loaded"""

_RUN = """\
Run a Python script with the checks on every DataLoader that it makes, in its child processes too.
SAFELOADER_MODE (strict, warn or off) and SAFELOADER_LOG apply. The exit status is the script's.

examples:
  safeloader run train.py --epochs 3
  safeloader run --guard --on-error replace train.py
  safeloader run --track-samples train.py
  SAFELOADER_MODE=warn safeloader run -m package.train
  torchrun --nproc-per-node 8 -m safeloader run train.py"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status. The `arguments` are by default those of the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may hold what the terminal cannot show.
    if arguments is None:
        arguments = sys.argv[1:]
    words = list(arguments)
    options = _parser().parse_args(words)
    if words[0] == "run":
        options.arguments = _words_after_the_script(words, options)

    try:
        return int(options.command(options))
    except (OSError, ValueError, TypeError, ImportError) as error:
        print(f"safeloader: {clean(str(error), 1200)}", file=sys.stderr)
    except KeyboardInterrupt:
        print("safeloader: interrupted", file=sys.stderr)
    except UsersCodeFailed as error:
        _print_failure(error.__cause__ or error, clean(str(error)))
    except Exception as error:
        _print_failure(error, "the command failed")
    return 2


def _print_failure(error: BaseException, message: str) -> None:
    print(OriginalError.of(error, keep_class=False).trace.strip(), file=sys.stderr)
    print(f"safeloader: {message}", file=sys.stderr)


def _words_after_the_script(words: list[str], options: argparse.Namespace) -> list[str]:
    """Return the script's own arguments as they were typed. argparse drops a "--" that is meant for the script."""
    own_words = words[: len(words) - len(options.arguments)]
    # The script is the last such word, since an option's value may be the same word.
    script_at = max(number for number, word in enumerate(own_words) if word == options.script)
    return words[script_at + 1 :]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("safeloader", description="Name the sample, file, transform or layer at fault.")
    parser.add_argument("--version", action="version", version=f"safeloader {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    as_written = argparse.RawDescriptionHelpFormatter
    _define_scan(
        commands.add_parser("scan", help="check a whole dataset", description=_SCAN, formatter_class=as_written)
    )
    _define_show(commands.add_parser("show", help="look at a batch", description=_SHOW, formatter_class=as_written))
    _define_profile(
        commands.add_parser("profile", help="find what slows loading", description=_PROFILE, formatter_class=as_written)
    )
    _define_run(
        commands.add_parser("run", help="check a script's loaders", description=_RUN, formatter_class=as_written)
    )
    commands.add_parser("demo", help="show six failures, without and with safeloader").set_defaults(command=demo.main)
    return parser


def _define_scan(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=scan.main)
    option = parser.add_argument
    option("target", metavar="TARGET", help="file.py:name, module:name or a folder")
    option("--schema", metavar="S", help="""one sample, as in "3xHxW" or '("3xHxW", "int[] in 0..9")'""")
    option("--against", metavar="T", help="another TARGET: report the samples that are in both")
    option("--duplicates", action="store_true", help="report the samples that are exact copies of another")
    option("--workers", metavar="N", type=_at_least(0), help="default: the loader's, else one for each core, up to 8")
    option("--limit", metavar="N", type=_at_least(1), help="scan only the first N samples")
    option("--timeout", metavar="S", type=float, default=60, help="seconds that one sample may take (default: 60)")
    option("--retries", metavar="N", type=_at_least(0), help="further tries after a transient error (default: 0)")
    option("--ignore", metavar="ID", action="append", default=[], help="switch a check off, such as non-finite")
    option("--json", metavar="F", help="write the report that safeloader.exclude reads")
    option("--html", metavar="F", help="write a page with charts and thumbnails")


def _define_show(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=show.main)
    option = parser.add_argument
    option("target", metavar="TARGET", help="file.py:name, module:name or a folder")
    option("--indices", metavar="I", type=int, nargs="+", help="the samples to show, by index")
    option("--count", metavar="N", type=_at_least(1), default=8, help="how many samples to show (default: 8)")
    option("--steps", action="store_true", help="show each sample after each read and transform too")
    option("--schema", metavar="S", help="one sample, as scan takes it")
    option("--html", metavar="F", help="write a page with the pictures")
    option("--png", metavar="F", help="write one picture of it all")


def _define_profile(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=profile.main)
    option = parser.add_argument
    option("target", metavar="TARGET", help="file.py:name or module:name")
    option("--seconds", metavar="S", type=float, default=10, help="how long to measure (default: 10)")


def _define_run(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run.main)
    option = parser.add_argument
    option("-m", dest="module", action="store_true", help="SCRIPT is a module, as with python -m")
    option("--guard", action="store_true", help="guard each top-level model and loss module too")
    option("--track-samples", action="store_true", help="print the hardest samples at the end; implies --guard")
    option("--schema", help="a schema for the samples of every loader, as scan takes it")
    option("--on-error", choices=POLICIES, help="what to do with a bad sample")
    option("script", metavar="SCRIPT", help="the script to run")
    option("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed on to it")


def _at_least(least: int) -> Callable[[str], int]:
    """Return an argparse type for a whole number of at least `least`."""

    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{clean(text, 40)!r} is not a whole number of at least {least}")
        return int(text)

    return number
