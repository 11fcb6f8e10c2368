from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event, get_ident, local

import pytest
import threadpoolctl
from threadpoolctl import threadpool_info, threadpool_limits

from ccs_cli import cores, encode
from ccs_cli.cores import map_on_cores

PATIENCE = 10  # seconds


def blas_threads():
    return min(
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    )


def test_a_file_does_not_depend_on_the_number_of_threads(small):
    for rate in ({}, {"ratio": "1/16"}, {"bpp": 2}):
        files = set()
        for threads in (1, 2, 3):
            with threadpool_limits(threads, "blas"):
                files.add(encode(small, **rate).to_bytes())
        assert len(files) == 1


def test_overlapping_callers_leave_the_threads_as_they_were():
    second_is_in, first_is_out = Event(), Event()

    def outlast_the_first(_):
        second_is_in.set()
        assert first_is_out.wait(PATIENCE)

    def start_the_second(_):
        second = pool.submit(map_on_cores, outlast_the_first, [0])
        assert second_is_in.wait(PATIENCE)
        return second

    before = blas_threads()
    with ThreadPoolExecutor(1) as pool:
        [second] = map_on_cores(start_the_second, [0])
        first_is_out.set()
        second.result()
    assert blas_threads() == before


class PerThreadBlas(local):
    """Stands in for MKL, whose limit holds for one thread."""

    user_api, internal_api, num_threads = "blas", "mkl", 4
    prefix = filepath = "libmkl_rt"

    def info(self, **options):
        return {"user_api": self.user_api, "num_threads": self.num_threads}

    def set_num_threads(self, count):
        self.num_threads = count


def load_only(monkeypatch, *libraries):
    monkeypatch.setattr(cores, "_blas", cores._blas.__wrapped__)
    monkeypatch.setattr(
        threadpoolctl.ThreadpoolController,
        "__init__",
        lambda self: setattr(self, "lib_controllers", list(libraries)),
    )


@pytest.mark.parametrize("asked", [1, 2, 4])
def test_a_limit_that_holds_per_thread_is_set_in_each(monkeypatch, asked):
    load_only(monkeypatch, blas := PerThreadBlas())
    blas.num_threads = asked
    assert map_on_cores(lambda _: blas.num_threads, range(6)) == [1] * 6
    assert blas.num_threads == asked


@pytest.mark.parametrize(
    ("settings", "threads"),
    [
        ({}, 3),
        ({"OMP_NUM_THREADS": "2"}, 2),
        ({"VECLIB_MAXIMUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": ""}, 3),
    ],
)
def test_the_cores_are_used_where_no_library_is_seen(monkeypatch, settings, threads):
    """As with Apple's Accelerate."""
    load_only(monkeypatch)
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    monkeypatch.setattr("os.environ", settings)
    together = Barrier(threads, timeout=PATIENCE)

    def meet(_):
        together.wait()
        return get_ident()

    assert len(set(map_on_cores(meet, range(6)))) == threads
