"""Trouble from outside ends in one line."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from conftest import ROOT

from ccs_cli import CcsError, Decoder, encode, load
from ccs_cli.cli import jobs
from ccs_cli.cores import map_in_processes

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and file numbers")


def exhaust_the_cpu(*arguments, **options):
    torch.empty(1 << 60, dtype=torch.uint8)


def exhaust_the_gpu(*arguments, **options):
    raise torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation"
    )


@pytest.mark.parametrize("exhaust", [exhaust_the_cpu, exhaust_the_gpu])
def test_running_out_of_memory(ccs_here, monkeypatch, small, exhaust):
    for name in ("a.ccs", "b.ccs"):
        encode(small).save(name)
    monkeypatch.setattr(Decoder, "run", exhaust)
    monkeypatch.setattr("ccs_cli.training.loop.dataset_images", exhaust)
    first, second = ccs_here(
        "decode", "a.ccs", "b.ccs", "--initial", "-q", status=1
    ).err.splitlines()
    (third,) = ccs_here("train", "--data", ".", "--out", "w", status=1).err.splitlines()
    assert "a.ccs" in first and "b.ccs" in second
    assert all("out of memory" in line for line in (first, second, third))


@posix
@pytest.mark.parametrize(
    "command",
    [
        "encode loop.png",
        "encode photo.png -o loop.png -f",
        "encode -r .",
        "compare photo.png photo.png -o loop.png",
    ],
)
def test_a_link_to_itself(ccs_here, command):
    os.symlink("loop.png", "loop.png")
    (line,) = ccs_here(*command.split(), "-q", status=1).err.splitlines()
    assert "loop.png: Too many levels" in line


@posix
@pytest.mark.parametrize(
    ("number", "command"), [(0, "encode -o x.ccs"), (1, "encode photo.png -o -"), (1, "info a")]
)
def test_a_closed_stream_that_is_needed(ccs, small, number, command):
    encode(small).save("a")
    (line,) = ccs(
        *command.split(), status=1, preexec_fn=lambda: os.close(number)
    ).error.splitlines()
    assert "is closed" in line


@posix
def test_closed_streams_that_are_not_needed(ccs):
    ccs("encode", "photo.png", preexec_fn=lambda: os.closerange(0, 3))
    assert load("photo.ccs").headers[0].width == 90


def test_a_slash_names_a_folder_on_windows_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as windows:
        windows.setattr(os, "sep", "\\")
        (job,) = jobs.plan(["a.png"], "out/", ".ccs")
    assert job.target == Path("out/a.ccs")


def test_windows_gets_no_more_workers_than_it_takes(monkeypatch):
    def pool(count, *arguments):
        raise InterruptedError(count)

    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", pool)
    monkeypatch.setattr(os, "environ", {})
    with monkeypatch.context() as windows, pytest.raises(InterruptedError, match="61"):
        windows.setattr(sys, "platform", "win32")
        next(map_in_processes(print, [None] * 200, 128))


def test_a_package_that_the_small_encoder_lacks_is_named(ccs_here, monkeypatch, small):
    def absent(*arguments):
        raise ModuleNotFoundError("No module named 'skimage'", name="skimage")

    encode(small).save("a.ccs")
    monkeypatch.setattr(Decoder, "parts", absent)
    (line,) = ccs_here("decode", "a.ccs", status=1).err.splitlines()
    assert "pip install scikit-image" in line


def test_the_small_encoder_asks_for_the_same_versions():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert set(settings["dependency-groups"]["encoder"]) < set(settings["project"]["dependencies"])


@pytest.mark.parametrize("call", ["decode", "levels", "batch"])
def test_an_image_is_not_something_to_decode(small, call):
    with pytest.raises(CcsError, match="ndarray"):
        getattr(Decoder(initial=True), call)([small] if call == "batch" else small)


AT_EXIT = """
import atexit, gc, sys
from ccs_cli.cli.app import main
if sys.argv.pop() == "nanobind":  # a stand-in for the metaclass that every such library makes
    metaclass = type("nb_meta", (type,), {"__module__": "nanobind"})
atexit.register(lambda: print("frozen" if gc.get_freeze_count() > 1000 else "collected"))
main()
"""


@pytest.mark.parametrize(("library", "garbage"), [("nanobind", "collected"), ("none", "frozen")])
def test_a_library_that_reports_leaks_gets_its_last_collection(library, garbage):
    printed = subprocess.check_output(
        [sys.executable, "-c", AT_EXIT, "--version", library], text=True
    )
    assert printed.split()[-1] == garbage
