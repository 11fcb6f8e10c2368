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
_MOST_THREADS = 8  # each holds a job's memory, and beyond this they only wait for the interpreter
_THREAD_SETTINGS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
_MOST_ON_WINDOWS = 61  # ProcessPoolExecutor refuses more there
_limiting = Lock()

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_NEVER = -1
_LARGEST_KEPT = 1 << 28  # bytes
# Entries in oneDNN's cache, which holds one tile's kernels, and in torch's own cache on top of that.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "1"}


def _threads_of_unseen_blas() -> int:
    """threadpoolctl cannot see Apple's Accelerate, which takes every core unless the environment says otherwise."""
    asked = os.environ.get("VECLIB_MAXIMUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() else os.cpu_count()) or 1


@cache
def _blas() -> Any:
    """Kept, because finding the libraries takes as long as encoding a thumbnail."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def map_on_cores(work: Callable[[_Job], _Value], jobs: Sequence[_Job]) -> list[_Value]:
    """Uses as many threads as numpy's matrix library would, and keeps that to one each meanwhile.

    So it does for a lone job: the last bits of a product, and with them a file's bytes, would vary with the cores.
    """
    blas = _blas()
    keep_to_one = partial(blas.limit, limits=1)
    with ExitStack() as limit:
        with _limiting:
            threads = max((library["num_threads"] for library in blas.info()), default=_threads_of_unseen_blas())
            if threads > 1:  # else another caller may hold the limit, and we would restore it after they lift it
                limit.enter_context(keep_to_one())
        if threads == 1 or len(jobs) == 1:
            return list(map(work, jobs))
        # The limit of MKL, and of any library built on OpenMP, holds only for the thread that sets it.
        with ThreadPoolExecutor(min(threads, _MOST_THREADS), initializer=keep_to_one) as pool:
            return list(pool.map(work, jobs))


def one_ahead(work: Callable[[_Job], _Value], jobs: Sequence[_Job]) -> Iterator[_Value]:
    """Like `map`, but a thread makes the next value while the caller uses this one."""
    if len(jobs) < 2:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(work, jobs[0])
        for job in jobs[1:]:
            value, coming = coming.result(), thread.submit(work, job)
            yield value
        yield coming.result()


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive a parent that was killed."""
    from multiprocessing import parent_process

    def watch() -> None:
        parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()


def map_in_processes(work: Callable[[_Job], _Value], jobs: Sequence[_Job], workers: int) -> Iterator[_Value]:
    """Results in the order of the jobs. 0 workers means one per core. It changes this process's environment."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    os.environ.update(dict.fromkeys(_THREAD_SETTINGS, "1"))
    count = min(workers or os.cpu_count() or 1, len(jobs))
    if sys.platform == "win32":
        count = min(count, _MOST_ON_WINDOWS)
    pool = ProcessPoolExecutor(count, get_context("spawn"), _follow_parent)
    try:
        yield from pool.map(work, jobs)
    except BrokenExecutor as error:
        raise CcsError("a worker was killed, perhaps for memory; use a lower -j and --skip-existing") from error
    finally:
        pool.shutdown(cancel_futures=True)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping every large tensor: the page faults can cost more than the convolutions.

    It cannot be undone, so only the command line may call it.
    """
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, _NEVER)
        mallopt(_M_ARENA_MAX, 1)  # so that a thread which writes an image reuses what the network freed


def keep_few_kernels() -> None:
    """Call before torch runs. Cached kernels pin holes in the heap, about 0.1 GB for each shape of tile."""
    for name, entries in _KERNEL_CACHES.items():
        os.environ.setdefault(name, entries)
