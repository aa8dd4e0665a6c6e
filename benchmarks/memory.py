"""The peak memory of a job and of the processes that it starts."""

import contextlib
import gc
import multiprocessing

import psutil


def _bytes_of(field, path):
    with open(path) as file:
        return sum(1024 * int(line.split()[1]) for line in file if line.startswith(f"{field}:"))


def _in_use(process):
    """Anonymous pages, in proportion so that none counts twice, and the machine's shared memory. Linux only.

    A batch that waits in torch's queue is in shared memory that no process has mapped, so no process would show it.
    """
    total = _bytes_of("Shmem", "/proc/meminfo")
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(OSError):
            total += _bytes_of("Pss_Anon", f"/proc/{each.pid}/smaps_rollup")
    return total


def _run(prepare, pipe):
    multiprocessing.set_start_method(None, force=True)  # the job's workers start as they usually would
    job = prepare()
    gc.freeze()  # or a collection in a worker copies the pages of every imported module, whichever the loader
    pipe.send("ready")
    pipe.recv()
    job()
    pipe.send("done")
    pipe.recv()


def peak_megabytes(prepare):
    """How far memory rises in a fresh process while the function that `prepare()` returns is running."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_run, args=(prepare, theirs))
    child.start()
    theirs.close()
    ours.recv()
    process = psutil.Process(child.pid)
    before = peak = _in_use(process)
    ours.send("go")
    while not ours.poll(0.01):
        peak = max(peak, _in_use(process))
    ours.send(ours.recv())
    child.join()
    return (peak - before) / 1e6
