import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from io import BytesIO
from pathlib import Path

import pytest
import torch
from conftest import both_models, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ccs_cli import Decoder, encode, load
from ccs_cli.cli.options import parse_size
from ccs_cli.errors import OptionError

CCS = [sys.executable, "-m", "ccs_cli"]


def tree(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@both_models
def test_encode_info_trim_decode(ccs_here, small, model):
    result = ccs_here("encode", "photo.png", "--ratio", "25%", "--model", model)
    assert not result.out
    assert f"{os.path.getsize('photo.ccs'):,} bytes" in result.err
    assert "(1/4)" in result.err
    info = json.loads(ccs_here("info", "photo.ccs", "--json").out)
    assert (info["width"], info["height"], info["ratio"], info["model"]) == (90, 75, 0.25, model)
    ccs_here("trim", "photo.ccs", "--ratio", "1/64", "-o", "small.ccs")
    assert "(1/64)" in ccs_here("info", "small.ccs").out
    assert not ccs_here("decode", "photo.ccs", "small.ccs", "-q").err
    whole, trimmed = (psnr(Image.open(f"{name}.decoded.png"), small) for name in ("photo", "small"))
    assert whole > 35 and whole - 3 > trimmed > 20


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif"])
def test_the_quality_of_a_lossy_output_trades_bytes_for_fidelity(ccs_here, small, suffix):
    encode(small, quality=95).save("photo.ccs")
    for quality in (30, 95):
        name = f"{quality}.{suffix}"
        ccs_here("decode", "photo.ccs", "--initial", "--quality", quality, "-o", name)
    coarse, fine = Path(f"30.{suffix}"), Path(f"95.{suffix}")
    assert coarse.stat().st_size < fine.stat().st_size / 2
    assert psnr(Image.open(fine), small) > psnr(Image.open(coarse), small) + 4
    Decoder(initial=True).save("photo.ccs", f"api.{suffix}", quality=30)
    assert Path(f"api.{suffix}").read_bytes() == coarse.read_bytes()


def test_pipes_carry_only_data(ccs, small):
    encoded = ccs("encode", stdin=Path("photo.png").read_bytes()).stdout
    decoded = Image.open(
        BytesIO(ccs("decode", "-", "--initial", "--format", "tif", stdin=encoded).stdout)
    )
    assert decoded.format == "TIFF" and psnr(decoded, small) > 24 and os.listdir() == ["photo.png"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX named pipes")
def test_named_pipes_work_both_ways(ccs):
    received = []
    for name in ("in", "out"):
        os.mkfifo(name)
    threading.Thread(
        target=lambda: Path("in").write_bytes(Path("photo.png").read_bytes()), daemon=True
    ).start()
    reader = threading.Thread(target=lambda: received.append(Path("out").read_bytes()), daemon=True)
    reader.start()
    ccs("encode", "in", "-o", "out")
    reader.join(10)
    assert load(received[0]).headers[0].width == 90


def test_a_closed_pipe_is_silent_and_a_terminal_gets_no_binary(ccs):
    pty = pytest.importorskip("pty", exc_type=ImportError)
    reading, writing = os.pipe()
    os.close(reading)
    command = [*CCS, "encode", "photo.png", "-o", "-"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")
    result = subprocess.run(command, stdout=pty.openpty()[1], stderr=subprocess.PIPE)
    assert result.returncode == 1 and b"terminal" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "encode -f photo.png",
        "encode -f photo.png --bpp 2",
        "info photo.ccs",
        "decode --initial photo.ccs",
    ],
)
def test_light_commands_never_import_torch(ccs, small, arguments):
    encode(small).save("photo.ccs")
    imports = ccs(*arguments.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).error
    assert "h5py" in imports and " torch" not in imports


def test_nothing_is_overwritten_without_force_and_an_input_never(ccs_here):
    Path("photo.ccs").write_text("precious")
    assert "-f" in ccs_here("encode", "photo.png", status=1).err
    ccs_here("encode", "photo.png", "-o", "./photo.png", "-f", status=1)
    assert Path("photo.ccs").read_text() == "precious" and Image.open("photo.png").size == (90, 75)
    ccs_here("encode", "photo.png", "-f")
    assert load("photo.ccs").headers[0].width == 90


def test_a_failed_write_leaves_the_old_file_and_no_other(ccs):
    resource = pytest.importorskip("resource")
    Path("photo.ccs").write_text("precious")
    before = tree(".")
    result = ccs(
        "encode",
        "photo.png",
        "-f",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    assert "photo.ccs" in result.error and tree(".") == before


def test_a_failed_input_is_named_and_the_rest_go_on(ccs_here):
    Path("junk.png").write_text("junk")
    lines = ccs_here("encode", "junk.png", "gone.png", "photo.png", "-q", status=1).err.splitlines()
    assert len(lines) == 2
    assert "junk.png: not a PNG" in lines[0]
    assert "gone.png: No such file" in lines[1]
    Path("cut.ccs").write_bytes(Path("photo.ccs").read_bytes()[:-9])
    result = ccs_here(
        "decode", "--initial", "--json", "cut.ccs", "photo.png", "photo.ccs", "-o", "out", status=1
    )
    assert "would both" in result.err
    result = ccs_here(
        "decode", "--initial", "--json", "cut.ccs", "junk.png", "photo.ccs", "-o", "out", status=1
    )
    assert [json.loads(line)["status"] for line in result.out.splitlines()] == [
        "failed",
        "failed",
        "done",
    ]
    assert list(tree("out")) == ["photo.decoded.png"]


@pytest.mark.parametrize(
    "arguments",
    [
        "encode photo.png --ratio 1.1",
        "encode photo.png --ratio 0.7 --model multirate",
        "encode photo.png --bpp 1 --plain",
        "encode photo.png --size big",
        "encode photo.png other.png -o -",
        "encode photo.png --nonsense",
        "decode photo.ccs -o out.xyz",
        "decode photo.ccs -o out.png --format jpeg",
        "decode photo.ccs --quality 80",
        "decode photo.ccs -o out.jpg --quality 0",
        "decode photo.ccs --format webp --quality 101",
    ],
)
def test_bad_usage_exits_with_two(ccs_here, arguments):
    assert not ccs_here(*arguments.split(), status=2).out and os.listdir() == ["photo.png"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_is_an_error(ccs_here, small):
    encode(small).save("photo.ccs")
    assert "CUDA" in ccs_here("decode", "photo.ccs", "--device", "cuda", status=1).err


def test_folders_are_mirrored_and_resumed_with_names_as_they_are(ccs, ccs_here):
    names = ["a b.PNG", "deep/é [bold]x[:smile:].jpg", "deep/-dash.v1.png", "no_suffix"]
    for name in [*names, "._hidden.png"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("photo.png", Path("in", name))
    Path("in/notes.txt").write_text("not an image")
    messages = ccs_here("encode", "-r", "in", "-o", "one").err
    assert all(name in messages for name in names)
    ccs("encode", "-r", "in", "-o", "two", "-j", "2")
    os.remove("two/a b.ccs")
    lines = ccs_here(
        "encode", "-r", "in", "-o", "two", "--skip-existing", "--json"
    ).out.splitlines()
    assert [json.loads(line)["status"] for line in lines] == [
        "done",
        "skipped",
        "skipped",
        "skipped",
    ]
    assert tree("one") == tree("two") and "deep/-dash.v1.ccs" in tree("one")
    ccs_here("decode", "-r", "one", "-o", "back", "--initial")
    assert len(tree("back")) == 4 and "deep/-dash.v1.decoded.png" in tree("back")


def test_colliding_outputs_are_caught_before_any_work(ccs_here):
    for name in ("a.png", "photo.jpg"):
        shutil.copy("photo.png", name)
    assert "photo.ccs" in ccs_here("encode", "-r", ".", status=1).err
    assert not list(Path().glob("*.ccs"))


def test_ranks_share_the_inputs(ccs, small):
    for name in "abc":
        encode(small).save(f"{name}.ccs")
    rank = {"TORCHELASTIC_RUN_ID": "test", "RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    ccs("decode", "-r", ".", "--initial", "-o", "out", env=os.environ | rank)
    assert list(tree("out")) == ["b.decoded.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_control_characters_in_a_name_stay_off_the_terminal_and_growth_is_noted(ccs):
    name = os.fsdecode(b"a\x1b[2J\n\xff.png")
    Image.new("L", (1, 1)).save(name)
    messages = ccs("encode", name).error
    assert "\x1b" not in messages
    assert len(messages.splitlines()) == 2
    assert "larger than its source" in messages


@given(
    st.integers(0, 10**6), st.sampled_from([("", 1), ("k", 1000), ("KB", 1000), (" MiB", 2**20)])
)
def test_sizes_parse(number, unit):
    assert parse_size(f"{number}{unit[0]}") == number * unit[1]
    with pytest.raises(OptionError):
        parse_size(f"-{number}{unit[0]}")
