"""Marks for the tests that cannot run on every system, and the rules that skip tests without a mark."""

import multiprocessing
import os
import sys

import pytest

from safeloader._scan import pool, scan_pass

HAS_FORK = hasattr(os, "fork")
IS_LINUX = sys.platform == "linux"

needs_fork = pytest.mark.skipif(not HAS_FORK, reason="needs fork")
needs_replay = pytest.mark.skipif(not IS_LINUX, reason="needs fork on Linux, for a replay")
needs_linux = pytest.mark.skipif(not IS_LINUX, reason="needs Linux")
needs_memfd = pytest.mark.skipif(not IS_LINUX, reason="needs Linux's memfd")
needs_signals = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
needs_posix_files = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")

FORKSERVER = pytest.param("forkserver", marks=needs_fork)

OPTIONAL_PACKAGES = {
    *("accelerate", "datasets", "lightning", "monai", "timm", "tokenizers", "transformers", "webdataset"),
    *("torch_geometric", "torchdata", "torchvision"),
    *("h5py", "matplotlib", "nibabel", "pandas", "soundfile", "tqdm"),
}


def skip_if_a_package_is_missing(error):
    if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_PACKAGES:
        pytest.skip(f"needs {error.name}", allow_module_level=True)


def do_without_fork():
    """Skip a test as soon as it starts a process by the default start method. One that names `spawn` runs.

    Most tests define their dataset in place, and a spawned worker could not import it. A scan that is not asked for
    workers takes none, so that its test runs.
    """

    def skip(*arguments):
        pytest.skip("needs fork")

    multiprocessing.Process.start = skip
    pool._default_context = skip
    scan_pass.ScanPass._default_workers = lambda self: self._settings.loader_workers
