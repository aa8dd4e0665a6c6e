"""The peak memory of a job and of the processes that it starts."""

import contextlib
import multiprocessing
import time

import psutil


def _in_use(process):
    """Proportional set sizes add up without counting shared pages twice."""
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def _run(prepare, ready, go):
    multiprocessing.set_start_method(None, force=True)  # the job's workers start as they usually would
    job = prepare()
    ready.set()
    go.wait()
    job()


def peak_megabytes(prepare):
    """How far memory rises in a fresh process while the function that `prepare()` returns is running."""
    context = multiprocessing.get_context("spawn")
    ready, go = context.Event(), context.Event()
    child = context.Process(target=_run, args=(prepare, ready, go))
    child.start()
    if not ready.wait(300):
        raise RuntimeError("the job did not start")
    process = psutil.Process(child.pid)
    before = peak = _in_use(process)
    go.set()
    while child.is_alive():
        peak = max(peak, _in_use(process))
        time.sleep(0.02)
    if child.exitcode:
        raise RuntimeError("the job failed")
    return (peak - before) / 1e6
