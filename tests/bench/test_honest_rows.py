"""A row says what was run, all that was asked for is run, and names stay text."""

import csv
import json
import pickle
import re
import shutil
import sys
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, psnr
from matplotlib.axes import Axes
from PIL import Image

import ccs_cli
from ccs_cli import CcsError, Outcome, benchmark
from ccs_cli.bench import registry

ODD_NAMES = ["a\r=2+2.png", "b\x1b[31m.png", "c\n@x\x9b\u2028.png", "d\u202egnp.png", "e\t\x7f.png"]
UNPRINTABLE = re.compile("[\0-\t\x0b-\x1f\x7f-\x9f\u2028\u202e]")
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such names")


def noisy(task):
    sigma = 1 + task.noise + (task.step or 0)
    return Outcome(task.image + np.random.default_rng(task.seed).normal(0, sigma, task.image.shape))


@pytest.fixture(autouse=True)
def folder(ccs_here, small, monkeypatch):
    Path("set").mkdir()
    Image.fromarray(small[:32, :48]).save("set/a.png")
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))

    ccs_cli.register_method("noisy", noisy)


def rows_of(ccs_here, command):
    return json.loads(ccs_here(*command.split(), "--json").out)


@posix
@pytest.mark.parametrize("layout", [[], ["--paper-table"]])
def test_bench_spells_out_control_characters(ccs_here, layout):
    for name in ODD_NAMES:
        shutil.copy("set/a.png", Path("set", name))
    Path("set").rename("s\x1bet")
    outputs = ["rows.csv", "rows.json", "rows.md", "rows.tex"]
    options = [
        "--dataset",
        "s\x1bet",
        "--method",
        "noisy",
        "--per-image",
        *(f"--output={name}" for name in outputs),
    ]
    printed = ccs_here("bench", *options, *layout, *([] if layout else ["--plot", "plot.svg"])).out
    texts = {path.name: path.read_bytes().decode() for path in Path().glob("[rp]*.[!p]*")}
    assert [
        name for name, text in (texts | {"terminal": printed}).items() if UNPRINTABLE.search(text)
    ] == []
    assert all("31m" in text for text in [printed, *map(texts.get, outputs)])
    table = list(csv.DictReader(StringIO(texts["rows.csv"])))
    assert len(table) == len(ODD_NAMES) + 2 and table[0]["image"] == r"a\r=2+2.png"
    assert {row["image"] for row in json.loads(texts["rows.json"])} == {*ODD_NAMES, "a.png", None}


@posix
def test_compare_spells_out_control_characters(ccs_here):
    for name in ODD_NAMES:
        shutil.copy("set/a.png", name)
    printed = ccs_here("compare", *ODD_NAMES, "--format", "csv", "-o", "page.html").out
    assert not UNPRINTABLE.search(printed + Path("page.html").read_bytes().decode())


def test_every_noise_level_and_step_gets_its_row(ccs_here):
    command = "bench --dataset set --method noisy --noise 5 --noise 10,5 --step 2 --step 4"
    rows = rows_of(ccs_here, command + " --save out -o rows.md")
    assert [(row["step"], row["noise"]) for row in rows] == [(2, 5), (2, 10), (4, 5), (4, 10)]
    assert rows[0]["psnr"] > rows[1]["psnr"] + 3 and len(list(Path("out/set/noisy").iterdir())) == 4
    for text in (
        Path("rows.md").read_text(),
        ccs_here(*command.split(), "--paper-table", "--format=markdown").out,
    ):
        assert "| step | noise |" in text and "| 4 | 10 |" in text and "noise 5" not in text
        assert all(f"{row['psnr']:.2f}" in text for row in rows) and "**" not in text


@pytest.mark.parametrize(
    "command",
    [
        "bench --dataset set --method noisy --protocol paper --protocol native",
        "bench --dataset set --method noisy --scale 0.5 --scale 1",
        "bench --dataset set --method noisy --seed 1 --seed 2",
        "bench --dataset set --method initial --matrix binary --block 8 --block 16",
        "compare set/a.png --method noisy --ratio 1/4 --ratio 1/8",
        "compare set/a.png --method noisy --step 4 --step 8",
    ],
)
def test_a_repeated_option_is_never_dropped(ccs_here, command):
    assert "takes one" in ccs_here(*command.split(), status=2).err


def test_a_paper_table_shows_each_image_with_its_own_best(ccs_here):
    Image.new("L", (16, 16)).save("set/black.png")
    ccs_cli.register_method(
        "dark", lambda task: Outcome(np.zeros_like(task.image) + (task.image > 0))
    )
    command = "bench --dataset set --method noisy,dark --per-image --paper-table --format markdown"
    text = ccs_here(*command.split()).out
    winners = re.findall(r"\| (\S+) \| (\S+) \| not stated \| \*\*", text)
    assert winners == [("a.png", "noisy"), ("black.png", "dark"), ("mean", "dark")]


@pytest.mark.parametrize("condition", ["noise", "step"])
def test_a_method_that_ignores_a_condition_gets_no_score_for_it(condition):
    ccs_cli.register_method(
        "deaf", lambda task: Outcome(task.image + np.random.normal(size=task.image.shape))
    )
    ccs_cli.register_method("far", lambda task: noisy(pickle.loads(pickle.dumps(task))))
    deaf, *others = benchmark(["set"], ["deaf", "noisy", "far"], **{condition: 5})
    assert deaf["psnr"] is None and f"task.{condition}" in deaf["absent"]
    assert others[0]["psnr"] == others[1]["psnr"] == pytest.approx(psnr(0, 6), abs=0.5)


@pytest.mark.parametrize("model", ["csnet", "multirate"])
def test_the_folder_that_train_leaves_is_a_method(model):
    Path("run").mkdir()
    shutil.copy(next(ROOT.glob(f"weights/{model}*.safetensors")), "run/mine.safetensors")
    for name in ("mine.checkpoint.safetensors", "renamed.safetensors"):
        shutil.copy(
            ROOT / "tests/training/samples/version-1.checkpoint.safetensors", Path("run", name)
        )
    from_folder, by_name = benchmark(["set"], ["run", model])
    assert from_folder["psnr"] == by_name["psnr"] > 20
    shutil.copy("run/mine.safetensors", "run/other.safetensors")
    with pytest.raises(CcsError, match="must hold one weights file"):
        next(benchmark(["set"], ["run"]))


@pytest.mark.parametrize(
    ("asked", "trained"), [("4%", "1/32"), ("30%", "1/4"), ("1", "1/2"), ("1/64", "1/64")]
)
def test_missing_weights_suggest_a_ratio_that_train_takes(asked, trained):
    (row,) = benchmark(["set"], ["mrccsnet"], [asked])
    assert f"--model mrccsnet --ratio {trained} " in row["absent"]


@pytest.mark.parametrize("options", ["", "--as-file", "--step 6"])
def test_compare_agrees_with_bench(ccs_here, options):
    common = f"--method multirate,initial,bcs-spl --ratio 1/4 {options}"
    compared = rows_of(ccs_here, f"compare set/a.png {common}")
    benched = rows_of(ccs_here, f"bench --dataset set --rgb {common}")
    assert [(row["psnr"], row["bpp"]) for row in compared] == [
        (row["psnr"], row["bpp"]) for row in benched
    ]
    assert all(bool(row["bpp"]) == bool(options) for row in benched)


def test_a_solver_scores_what_decode_gives():
    (row,) = benchmark(["set"], ["bcs-spl"], ["1/4"], seed=3)
    grey = np.asarray(Image.open("set/a.png").convert("L"))
    encoded = ccs_cli.encode(
        grey, matrix=ccs_cli.sensing_matrix("gaussian", "1/4", seed=3), plain=True
    )
    assert row["psnr"] == pytest.approx(
        psnr(grey, ccs_cli.decode(encoded, method="bcs-spl")), abs=1e-4
    )


def test_files_are_captioned_by_name_and_only_lossy_ones_by_size(ccs_here, monkeypatch):
    image, deep = (
        Image.open("set/a.png").point(lambda level: level ^ 1),
        Path("a-folder-with-a-long-name" * 2),
    )
    names = [
        deep / name
        for name in ("tv/a.png", "gsr/a.png", "b.tif", "exact.webp", "c.jpg", "d.webp", "e.avif")
    ]
    for name in names:
        name.parent.mkdir(parents=True, exist_ok=True)
        image.save(name, lossless=name.stem == "exact")
    titles = []
    monkeypatch.setattr(Axes, "set_title", lambda self, title, **style: titles.append(title))
    rows = json.loads(ccs_here("compare", "set/a.png", *names, "--json", "-o", "sheet.png").out)
    assert [bool(row["bpp"]) for row in rows] == [False] * 4 + [True] * 3
    captions = [Path(title.split()[0]).as_posix() for title in titles]
    assert captions == ["set/a.png", "tv/a.png", "gsr/a.png", *(name.name for name in names[2:])]


@pytest.mark.parametrize("colour", [False, True])
def test_the_rivals_are_set_up_for_psnr(colour, small):
    Image.fromarray(small[:64, :64]).save("set/a.png")
    avif, tuned, jxl = benchmark(["set"], ["avif", "avif-psnr", "jxl"], bpps=[2], colour=colour)
    assert [row["bpp"] for row in (avif, tuned, jxl)] == pytest.approx([2] * 3)
    assert tuned["psnr"] > avif["psnr"] + 0.1 and jxl["psnr"] > 28


def test_the_set11_table_has_every_ratio_of_the_adaptive_rival():
    assert "| CASNet (published) | adaptive | 21.97 | 26.41 |" in (
        ROOT / "docs/results.md"
    ).read_text("utf-8")


@pytest.mark.parametrize(
    ("dataset", "rival", "words"),
    [
        ("set14", "jpeg", "above JPEG"),
        ("set14", "webp", "above WebP"),
        ("set14", "avif-psnr", "below AVIF"),
        ("bsds100", "jpeg", "over JPEG"),
        ("bsds100", "webp", "over WebP"),
    ],
)
def test_the_readme_gives_the_measured_leads(dataset, rival, words):
    def scores(name, method):
        rows = json.loads((ROOT / f"docs/results/size-{dataset}-{name}.json").read_text())
        return np.array([row["psnr"] for row in rows if row["method"] == method])

    leads = (scores("adaptive", "adaptive") - scores("codecs", rival)) * (
        -1 if "below" in words else 1
    )
    assert f"{leads.min():.1f} to {leads.max():.1f} dB {words}" in (ROOT / "README.md").read_text(
        "utf-8"
    )
