"""No command destroys or exposes a file."""

import errno
import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from conftest import ROOT

from ccs_cli import atomic, encode, load
from ccs_cli.atomic import OccupiedError, write_atomically
from ccs_cli.cli import guard

posix = pytest.mark.skipif(
    sys.platform == "win32", reason="needs POSIX links, pipes and permissions"
)
WEIGHTS = ROOT / "weights/multirate.safetensors"
TRAIN = "train --data photos --steps 1 --batch-size 1 --crop 32"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def copy_photo(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("photo.png", name)


def intrude_at_first_write(monkeypatch, name):
    """Another program writes `name` after every early check has passed."""
    fsync = os.fsync

    def intrude(number):
        if not Path(name).exists():
            Path(name).write_text("precious")
        fsync(number)

    monkeypatch.setattr(os, "fsync", intrude)


@posix
@pytest.mark.parametrize(
    "command",
    [
        "encode photo.png --model w.safetensors -o w.safetensors",
        "encode photo.png --model link.png -o w.safetensors",
        "encode photo.png --model w.safetensors -o w.safetensors.0123abcd.part0",
        "decode photo.ccs --initial --model w.safetensors -o link.png",
        "compare photo.png --method jpeg,w.safetensors -o link.png",
        "compare photo.png photo.ccs --model w.safetensors -o link.png",
        "bench --dataset photos --method jpeg --bpp 2 --plot photos/a.png",
        "bench --dataset photos --model w.safetensors --plot link.png",
        f"{TRAIN} --init w.safetensors --out w.safetensors",
        f"{TRAIN} --out photos/a.png",
        f"{TRAIN} --out photos/b.safetensors",
    ],
)
def test_no_input_is_overwritten_whichever_option_names_it(ccs_here, small, command):
    copy_photo("photos/a.png", "photos/b.curve.png", "w.safetensors.0123abcd.part0")
    shutil.copy(WEIGHTS, "w.safetensors")
    os.symlink("w.safetensors", "link.png")
    encode(small).save("photo.ccs")
    before = contents()
    assert "is an input" in ccs_here(*command.split(), "-f", status=1).err
    assert contents() == before


def test_bundled_weights_and_named_data_sets_are_inputs(ccs_here, monkeypatch):
    copy_photo("data/set5/a.png")
    monkeypatch.setenv("CCS_DATA_DIR", "data")
    for output in (WEIGHTS, Path("data/set5/a.png")):
        with pytest.raises(guard.CcsError, match="is an input"):
            guard.guard_outputs([output], ["Set5"], force=True)


@posix
def test_a_redirected_input_is_an_input(ccs):
    before = contents()
    ccs(
        "encode",
        "-o",
        "photo.png",
        "-f",
        status=1,
        preexec_fn=lambda: os.dup2(os.open("photo.png", os.O_RDONLY), 0),
    )
    assert contents() == before


def test_a_file_that_appears_while_encoding_is_kept(ccs_here, monkeypatch):
    intrude_at_first_write(monkeypatch, "photo.ccs")
    assert "photo.ccs exists" in ccs_here("encode", "photo.png", status=1).err
    assert Path("photo.ccs").read_text() == "precious"
    assert sorted(os.listdir()) == ["photo.ccs", "photo.png"]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (f"{TRAIN} --init multirate --out", "out.safetensors"),
        ("bench --dataset photos --method jpeg --bpp 2 -o", "out.json"),
        ("compare photo.png photos/a.png -o", "out.csv"),
    ],
)
def test_a_long_run_keeps_its_result_beside_a_file_that_appears(
    ccs_here, monkeypatch, command, output
):
    copy_photo("photos/a.png")
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    intrude_at_first_write(monkeypatch, output)
    spare = Path(ccs_here(*command.split(), output, status=1).err.split()[-1])
    assert Path(output).read_text() == "precious"
    assert spare.suffix == Path(output).suffix and spare.stat().st_size > 50


def test_a_long_run_replaces_only_its_own_file(ccs_here):
    path = Path("rows.json")
    guard.guard_outputs([path], [], force=False)
    write_atomically(path, b"one")
    write_atomically(path, b"two")
    assert path.read_bytes() == b"two"
    path.write_text("precious")
    with pytest.raises(OccupiedError):
        write_atomically(path, b"three")
    assert path.read_text() == "precious"


@pytest.mark.parametrize(("replace", "links"), [(True, True), (False, True), (False, False)])
def test_two_writers_leave_one_whole_file(tmp_path, monkeypatch, replace, links):
    def no_links(*paths):
        raise OSError(errno.EPERM, "as on exFAT")

    def write(data):
        try:
            write_atomically(tmp_path / "out", data, replace=replace)
        except OccupiedError:
            return None
        return data

    both_drafts_are_open = Barrier(2, timeout=20)
    monkeypatch.setattr(os, "fsync", lambda number: both_drafts_are_open.wait())
    if not links:
        monkeypatch.setattr(atomic.os, "link", no_links)
    with ThreadPoolExecutor(2) as pool:
        written = list(filter(None, pool.map(write, [b"a" * 99, b"b" * 9])))
    assert len(written) == (2 if replace else 1)
    assert (tmp_path / "out").read_bytes() in written and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("command", "output"),
    [("encode photo.png", "photo.ccs"), ("decode --initial in.ccs", "in.decoded.png")],
)
def test_skip_existing_skips_only_whole_outputs(ccs_here, small, command, output):
    def outcome(*more, status=0):
        return json.loads(
            ccs_here(*command.split(), "--skip-existing", "--json", *more, status=status).out
        )["status"]

    encode(small).save("in.ccs")
    Path(output).touch()
    assert [outcome(), outcome(), outcome("-f")] == ["done", "skipped", "skipped"]
    whole = Path(output).read_bytes()
    for damaged in (whole[: len(whole) // 2], bytes(len(whole))):
        Path(output).write_bytes(damaged)
        assert outcome(status=1) == "failed" and Path(output).read_bytes() == damaged
        assert outcome("-f") == "done" and Path(output).read_bytes() == whole


@posix
@pytest.mark.parametrize(("source", "expected"), [(0o600, 0o600), (0o440, 0o640), (0o777, 0o644)])
def test_outputs_are_as_private_as_their_source(ccs_here, request, source, expected):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    os.chmod("photo.png", source)
    Path("old.png").touch()
    ccs_here("encode", "photo.png")
    ccs_here("trim", "photo.ccs", "--ratio", "1/64")
    ccs_here("decode", "--initial", "photo.ccs", "-o", "old.png", "-f")
    ccs_here("compare", "photo.png", "old.png", "-o", "rows.csv")
    for name in ("photo.ccs", "photo.trimmed.ccs", "old.png", "rows.csv"):
        assert stat.S_IMODE(os.stat(name).st_mode) == expected


@posix
def test_a_tree_follows_links_once_and_leaves_out_pipes(ccs_here):
    copy_photo("in/real/a.png", "elsewhere/b.png")
    links = {
        "in/linked": "../elsewhere",
        "in/alias": "real",
        "in/real/up": "../..",
        "elsewhere/back": "../in",
    }
    for link, target in links.items():
        os.symlink(target, link)
    os.mkfifo("in/pipe.png")
    os.mkfifo("in/pipe.ccs")
    ccs_here("encode", "-r", "in", "-o", "out")
    assert sorted(map(str, Path("out").rglob("*.ccs"))) == ["out/linked/b.ccs", "out/real/a.ccs"]
    ccs_here("encode", "-r", "in")
    assert len(ccs_here("decode", "--initial", "--json", "-r", "in").out.splitlines()) == 2


@pytest.mark.parametrize(
    "names", [("a.png", "A.jpg"), ("x/a.png", "X/a.jpg"), ("\xe9.png", "e\u0301.jpg")]
)
def test_names_that_a_disk_takes_for_one_are_caught_before_any_work(ccs_here, monkeypatch, names):
    copy_photo(*(f"in/{name}" for name in names))
    if not Path("PHOTO.PNG").exists():
        ccs_here("encode", "-r", "in", "-o", "both")
        assert [load(path).headers[0].width for path in Path("both").rglob("*.ccs")] == [90, 90]
        monkeypatch.setattr(guard, "_ignores_case", lambda target: True)
    assert "would both" in ccs_here("encode", "-r", "in", "-o", "out", "-f", status=1).err
    assert not Path("out").exists()
