"""The private names of torch that a profile needs."""

from __future__ import annotations

import threading
from typing import Any


def stop_workers(iterator: Any, patience: float) -> None:
    """Have an iterator's workers end. Those still loading after `patience` seconds are terminated.

    torch does the same, but first waits five seconds for each.
    """
    workers = list(getattr(iterator, "_workers", ()))
    if not workers:
        return

    def terminate() -> None:
        for worker in workers:
            if hasattr(worker, "terminate"):  # It may be a thread.
                worker.terminate()

    timer = threading.Timer(patience, terminate)
    timer.start()
    try:
        iterator._shutdown_workers()
    finally:
        timer.cancel()
        timer.join()
