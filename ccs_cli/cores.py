"""Getting the most from the CPU: threads, worker processes, and the allocator."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from threading import Lock, Thread
from typing import Any, TypeVar

from ccs_cli.errors import CcsError

_Job = TypeVar("_Job")
_Value = TypeVar("_Value")

# Our limit on threads. Each holds a job's memory, and more would only wait for the interpreter.
_MAX_THREADS = 8
# The variables by which matrix libraries (BLAS) learn how many threads to use.
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Python's ProcessPoolExecutor refuses more workers than this on Windows.
_MAX_WINDOWS_WORKERS = 61
# This lock is held while the matrix library's number of threads is read and changed.
_blas_lock = Lock()

# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1  # free bytes above which memory goes back to the system
_M_MMAP_THRESHOLD = -3  # bytes from which a block is mapped by itself, and unmapped when freed
_M_ARENA_MAX = -8  # how many heaps the threads may have
# As the value of _M_TRIM_THRESHOLD, this turns trimming off.
_NEVER = -1
# Bytes of the largest freed block that we keep for reuse.
_LARGEST_KEPT_BLOCK = 256 << 20
# Entries in the caches of compiled kernels. oneDNN's holds those of one tile, which makes torch's
# own cache on top of it needless.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "1"}


def _threads_of_unseen_blas() -> int:
    """How many threads a matrix library uses that threadpoolctl cannot see.

    Apple's Accelerate is one. It takes every core, unless the environment says otherwise.
    """
    asked = os.environ.get("VECLIB_MAXIMUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() else os.cpu_count()) or 1


@cache
def _blas() -> Any:
    """The controller of the loaded matrix libraries. Finding them is slow, so it is done once."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def map_on_cores(work: Callable[[_Job], _Value], jobs: Sequence[_Job]) -> list[_Value]:
    """Like `map`, on as many threads as numpy's matrix library would use.

    Meanwhile that library is kept to one thread, even for a single job. Otherwise the last bits of
    a matrix product, and with them the bytes of a file, would depend on the number of cores.
    """
    blas = _blas()
    keep_to_one = partial(blas.limit, limits=1)
    with ExitStack() as limit:
        with _blas_lock:
            counts = [library["num_threads"] for library in blas.info()]
            threads = max(counts, default=_threads_of_unseen_blas())
            # A count of 1 may be another caller's limit. If we set ours on top of it, we might
            # restore that 1 after they have lifted it, and it would stay for good.
            if threads > 1:
                limit.enter_context(keep_to_one())
        if threads == 1 or len(jobs) == 1:
            return list(map(work, jobs))
        # With MKL, or any library built on OpenMP, a limit holds only for the thread that sets it.
        with ThreadPoolExecutor(min(threads, _MAX_THREADS), initializer=keep_to_one) as pool:
            return list(pool.map(work, jobs))


def one_ahead(work: Callable[[_Job], _Value], jobs: Sequence[_Job]) -> Iterator[_Value]:
    """Like `map`, but a thread computes the next value while the caller uses this one."""
    if len(jobs) < 2:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(work, jobs[0])
        for job in jobs[1:]:
            value = coming.result()
            coming = thread.submit(work, job)
            yield value
        yield coming.result()


def _follow_parent() -> None:
    """Makes a worker process leave Ctrl-C to its parent, and exit if the parent is killed."""
    from multiprocessing import parent_process

    def watch() -> None:
        parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()


def map_in_processes(
    work: Callable[[_Job], _Value], jobs: Sequence[_Job], workers: int
) -> Iterator[_Value]:
    """Like `map`, in that many worker processes; 0 means one for each core.

    To keep each worker to one thread, it changes the environment of this process.
    """
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    os.environ.update(dict.fromkeys(_THREAD_SETTINGS, "1"))
    count = min(workers or os.cpu_count() or 1, len(jobs))
    if sys.platform == "win32":
        count = min(count, _MAX_WINDOWS_WORKERS)
    pool = ProcessPoolExecutor(count, get_context("spawn"), _follow_parent)
    try:
        yield from pool.map(work, jobs)
    except BrokenExecutor as error:
        raise CcsError(
            "a worker was killed, perhaps for memory; use a lower -j and --skip-existing"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    By default it unmaps every large tensor, and the page faults of the next can cost more than the
    convolutions. The setting cannot be undone, so only the command line may call this.
    """
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _NEVER)
        # With one heap, the thread that writes an image reuses what the network has freed.
        mallopt(_M_ARENA_MAX, 1)


def keep_few_kernels() -> None:
    """Bounds torch's caches of CPU kernels. It has an effect only before torch first runs.

    Cached kernels fragment the heap, which costs about 0.1 GB for each shape of tile.
    """
    for name, entries in _KERNEL_CACHES.items():
        os.environ.setdefault(name, entries)
