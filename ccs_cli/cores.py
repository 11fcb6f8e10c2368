"""Sharing numpy work among the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from threading import Lock
from typing import TypeVar

_Job = TypeVar("_Job")
_Value = TypeVar("_Value")
_MOST_THREADS = 8  # each holds a job's memory, and beyond this they only wait for the interpreter
_limiting = Lock()


def _threads_of_unseen_blas() -> int:
    """threadpoolctl cannot see Apple's Accelerate, which takes every core unless the environment says otherwise."""
    asked = os.environ.get("VECLIB_MAXIMUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() else os.cpu_count()) or 1


def map_on_cores(work: Callable[[_Job], _Value], jobs: Sequence[_Job]) -> list[_Value]:
    """Uses as many threads as numpy's matrix library would, and keeps that to one each meanwhile.

    So it does for a lone job: the last bits of a product, and with them a file's bytes, would vary with the cores.
    """
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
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
