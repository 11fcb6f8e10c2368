"""Running jobs in several processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from ccs_cli.cli.jobs import Job
from ccs_cli.cli.tally import Result
from ccs_cli.errors import CcsError

_THREAD_SETTINGS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
_MOST_ON_WINDOWS = 61  # ProcessPoolExecutor refuses more there


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive a parent that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def in_parallel(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> Iterator[Result]:
    """Results in the order of the jobs. 0 workers means one per core."""
    os.environ.update(dict.fromkeys(_THREAD_SETTINGS, "1"))
    count = min(workers or os.cpu_count() or 1, len(jobs))
    if sys.platform == "win32":
        count = min(count, _MOST_ON_WINDOWS)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield from pool.map(work, jobs)
    except BrokenProcessPool as error:
        raise CcsError("a worker was killed, perhaps for memory; use a lower -j and --skip-existing") from error
    finally:
        pool.shutdown(cancel_futures=True)
