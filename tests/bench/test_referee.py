"""Other people's networks and results are scored as they are, and records say how."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import tifffile
import torch
import torch.nn.functional as F
from conftest import psnr
from PIL import Image
from torch import nn

import ccs_cli
from ccs_cli import Outcome, benchmark
from ccs_cli.bench import registry
from ccs_cli.codec import table
from ccs_cli.decoders.best import Best
from ccs_cli.operators.mixing import Mixing

MODULE = """
from torch import nn
import ccs_cli

def darker(task):
    return ccs_cli.Outcome(task.image - 1.0)

class Wrapped:
    def __call__(self, task):
        return darker(task)

class Net(nn.Sequential):
    def __init__(self, ratio):
        super().__init__()
        self.sensing = nn.Conv2d(1, round(16 * ratio), 4, 4, bias=False)
        self.expand = nn.ConvTranspose2d(round(16 * ratio), 1, 4, 4)

    def forward(self, y):
        return self.expand(y)

class Blind(nn.Module):
    def __init__(self, ratio):
        super().__init__()

def peak(a, b):
    return abs(a - b.astype(float)).max()

def bare(task):
    return task.image
"""


class Faded(nn.Module):
    """Its answer contradicts its measurements, and depends on the mean of the whole image."""

    def __init__(self, ratio):
        super().__init__()
        self.side = round(ratio**-0.5)
        self.sensing = nn.Conv2d(1, 1, self.side, self.side, bias=False)
        nn.init.constant_(self.sensing.weight, 1 / self.side**2)

    def forward(self, y):
        return F.interpolate(0.8 * y + 0.2 * y.mean(), scale_factor=self.side)


@pytest.fixture(autouse=True)
def images(ccs_here, small, monkeypatch):
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    monkeypatch.setattr(table, "_registered", {})
    images = {"img_1": small[:32, :32, 1], "img_1_2": small[32:64, :48, 1] // 2}
    for folder in ("set", "out"):
        Path(folder).mkdir()
    for name, image in images.items():
        Image.fromarray(image).save(f"set/{name}.png")
    return images


@pytest.fixture
def module(monkeypatch):
    """A user's code in the current folder, which is not on the path, as under the ccs script."""
    Path("mine.py").write_text(MODULE)
    Path("package").mkdir()
    Path("package/__init__.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    for name in ("mine", "package"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("shape", [(32, 64), (40, 50), (32, 640)])
def test_a_users_network_is_scored_as_it_answers(bench, photo, shape):
    image = np.tile(photo[..., 1], 2)[: shape[0], : shape[1]]
    Image.fromarray(image).save("out/a.png")
    ccs_cli.register_model("faded", Faded)
    network = Faded(1 / 4)
    torch.save(network.state_dict(), "faded.pth")
    padded = np.pad(image, [(0, -side % 32) for side in shape], "symmetric")
    with torch.no_grad():
        answer = network(network.sensing(torch.tensor(padded / 255).float()[None, None]))
    answer = np.rint(255 * answer[0, 0, : shape[0], : shape[1]].numpy())

    (record,) = bench("--dataset out --method faded.pth:faded@1/4 --json")
    assert record["psnr"] == pytest.approx(psnr(answer, image), abs=0.01)
    assert (record["padding"], record["correction"]) == ("mirrored to multiples of 32", "none")


def test_records_name_every_correction(bench):
    def corrections(options):
        return [record["correction"] for record in bench(f"{options} --json")]

    assert corrections("--method csnet,initial,multirate") == ["none", "none", "the guarantee"]
    assert corrections("--method jpeg --bpp 4") == ["interpolated between two settings"]
    assert "Correction: the guarantee (multirate)" in bench("--method multirate")


@pytest.mark.parametrize("ratio", ["10%", "7%", "12%"])
def test_a_single_ratio_network_has_no_score_at_another(ratio):
    for record in benchmark(["set"], ["csnet", "rkccsnet-16"], [ratio]):
        assert record["psnr"] is None and "senses at 1/16 only" in record["absent"]


@pytest.mark.parametrize(("taken", "column"), [(1 / 16, "6.25%"), (0.04, "4%"), (1 / 4, "25%")])
def test_a_saved_score_stands_under_the_ratio_that_it_took(bench, taken, column):
    (record,) = bench("--method initial --ratio 10% --json")
    changes = {"method": "csnet", "dataset": "set11", "ratio": taken, "published_psnr": 28.34}
    Path("old.json").write_text(json.dumps([record | changes]))
    text = bench("--from old.json --paper-table --format markdown")
    head, *body = (line.split("|") for line in text.splitlines() if line.startswith("|"))
    (line,) = (dict(zip(head, cells, strict=True)) for cells in body if " csnet " in cells)
    assert line[" 10% "].isspace() and f"{record['psnr']:.2f}" in line[f" {column} "]
    assert bench("--from old.json --json")[0]["published_psnr"] is None


@pytest.mark.parametrize(
    ("first", "second", "columns"),
    [
        ("--ratio 10%", "--ratio 25%,4%", "| 4% | 10% | 25% |"),
        ("--ratio 1/2", "--ratio 1/64", "| 1/64 | 1/2 |"),
        ("--bpp 10", "--bpp 2,0.5", "| 0.5 bpp | 2 bpp | 10 bpp |"),
    ],
)
def test_the_columns_of_a_papers_table_rise(bench, first, second, columns):
    for name, rates in (("a", first), ("b", second)):
        ccs_cli.register_method(name, lambda task: Outcome(task.image ^ 1))
        bench(f"--method {name} {rates} -o {name}.json")
    assert columns in bench("--from a.json b.json --paper-table --format markdown")


def test_latex_has_urban100s_published_rows_and_names_version_and_weights(bench):
    (record,) = bench("--method initial --ratio 10% --json")
    Path("rows.json").write_text(json.dumps([record | {"dataset": "urban100"}]))
    latex = bench("--from rows.json --paper-table --format latex")
    assert all(figure in latex for figure in ("31.41", "28.77", "28.50"))
    for text in (latex, bench("--from rows.json --format latex")):
        assert f"ccs {ccs_cli.__version__}" in text and record["weights"] in text


WRITERS = {
    "{}.png": lambda path, levels: Image.fromarray(levels).save(path),
    "{}_PSNR_48.13.bmp": lambda path, levels: Image.fromarray(levels).convert("RGB").save(path),
    "{}.png.npy": lambda path, levels: np.save(path, levels[None, None] / np.float32(255)),
    "{}-out.mat": lambda path, levels: scipy.io.savemat(path, {"x": levels.astype(float)}),
    "{}.tif": lambda path, levels: tifffile.imwrite(path, levels / np.float32(255)),
    "{} deep.png": lambda path, levels: Image.fromarray(levels * np.uint16(257)).save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_results_are_matched_by_name_in_any_units(bench, images, name):
    for stem, image in images.items():
        WRITERS[name]("out/" + name.format(stem.upper()), image ^ 1)
    records = bench("--results out --ratio 10% --label out=Theirs --per-image --json")
    assert [record["psnr"] for record in records] == pytest.approx([48.1308] * 3)
    assert (records[-1]["label"], records[-1]["target"]) == ("Theirs", "1/10")


def test_a_dark_result_takes_the_units_of_the_others(images):
    Image.new("L", (16, 16), 1).save("set/dark.png")
    for stem, image in (images | {"dark": np.ones((16, 16))}).items():
        np.save(f"out/{stem}.npy", image.astype(float))
    assert next(benchmark(["set"], ratios=[0.1], results="out"))["psnr"] == np.inf


@pytest.mark.parametrize("options", ["", "--rgb"])
def test_saved_pictures_score_as_their_method(bench, small, options):
    Image.fromarray(small[:32, :32]).save("set/img_1.bmp")
    (record,) = bench(f"--method initial --save kept {options} --json")
    (again,) = bench(f"--results kept/set/initial --ratio 1/16 {options} --json")
    assert again["psnr"] == record["psnr"]
    command = f"--method initial --results kept/set/initial --ratio 1/16 {options} --save kept -f"
    assert "is an input" in bench(command, 2)


@pytest.mark.parametrize(
    ("files", "options", "status", "message"),
    [
        ({}, "--ratio 10%", 1, "no result for 1 of the 2 images"),
        ({"img_1": 0, "img_1_error": 0}, "--ratio 10%", 1, "are both results for img_1.png"),
        ({"img_1": np.zeros((33, 33))}, "--ratio 10%", 1, "crop any padding"),
        ({"img_1": np.full((32, 32), np.nan)}, "--ratio 10%", 1, "img_1.npy"),
        ({"img_1": np.full((32, 32), 1e9)}, "--ratio 10%", 1, "from 0 to 1"),
        ({}, "", 2, "needs the one --ratio"),
        ({}, "--ratio 10%,25%", 2, "needs the one --ratio"),
    ],
)
def test_bad_results_get_one_line(bench, images, files, options, status, message):
    for stem, array in (files | {"img_1_2": images["img_1_2"]}).items():
        np.save(f"out/{stem}.npy", array)
    assert message in bench(f"--results out {options}", status)


@pytest.mark.parametrize(
    "name", ["mine:Wrapped", "mine:darker", "mine.py:darker", "package:darker"]
)
def test_a_method_and_a_metric_need_no_entry_point(bench, module, name):
    (record,) = bench(f"--method {name} --metric mine:peak --json")
    assert (record["method"], record["peak"]) == (name, 1)


def test_a_network_needs_no_entry_point(bench, module):
    exec(MODULE, code := {})
    torch.save(code["Net"](1 / 2).state_dict(), "net.pth")
    for record in bench("--method net.pth:mine:Net@1/2 --json"):
        assert (record["target"], record["parameters"]) == ("1/2", 2 * 8 * 16 + 1)
    assert "module named sensing" in bench("--method net.pth:mine:Blind", 1)


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("nowhere:Wrapped", 1, "No module named 'nowhere'"),
        ("mine:lost", 1, "has no attribute 'lost'"),
        ("mine:peak", 2, "takes one Task"),
        ("mine:bare", 1, "not a ccs_cli.Outcome"),
        ("mine:Net", 2, "FILE:mine:Net"),
    ],
)
def test_bad_code_gets_one_line(bench, module, name, status, message):
    assert message in bench(f"--method {name}", status)


@pytest.mark.parametrize("files", ["a.ccs", "a.ccs a.ccs", "a.ccs set/img_1.png", "nameless"])
def test_compare_gives_no_psnr_without_an_original(ccs_here, images, files):
    for name in ("a.ccs", "nameless"):
        ccs_cli.encode(images["img_1"], matrix="walsh").save(name)
    printed = ccs_here("compare", *files.split(), status=1)
    assert not printed.out and "holds no original" in printed.err


def test_each_matrix_has_its_records_its_line_and_its_pictures(bench):
    Path("set/img_1_2.png").unlink()
    np.save("phi.npy", np.random.default_rng(0).normal(size=(16, 64)))
    names = ["walsh", "fourier", "gaussian", "phi.npy"]
    common = "--method initial --ratio 1/8,1/4"
    records = bench(f"{common} --matrix {','.join(names)} --save kept --json -o all.json")
    alone = [record for name in names for record in bench(f"{common} --matrix {name} --json")]
    for key in ("psnr", "matrix", "matrix_name"):
        assert [record[key] for record in records] == [record[key] for record in alone]
    assert len({record["psnr"] for record in records}) == len(list(Path().glob("kept/*/i*/*"))) == 8
    text = bench("--from all.json --paper-table --format markdown")
    assert all(f"| set | {name} | initial | fixed |" in text for name in names)
    assert f"**{max(record['psnr'] for record in records):.2f}**" in text
    by_default = benchmark(["set"], ["initial"], matrix=["walsh", np.load("phi.npy")])
    assert [record["target"] for record in by_default] == ["1/16", "1/4"]


@pytest.mark.parametrize(("option", "is_global"), [("", True), ("--matrix gaussian", False)])
def test_best_decodes_the_global_gsm_or_a_matrix(bench, monkeypatch, option, is_global):
    """Learning from the picture is slow, so a mock gives the linear image in its place."""
    calls = []

    def reconstruct(self, planes):
        calls.append(isinstance(planes[0].operator, Mixing))
        return [plane.operator.adjoint(plane.values) for plane in planes]

    monkeypatch.setattr(Best, "reconstruct", reconstruct)
    Path("set/img_1_2.png").unlink()
    (record,) = bench(f"--method best --ratio 1/4 {option} --json")
    assert set(calls) == {is_global}
    assert record["psnr"] and record["weights"] and record["multiply_adds"] is None


def test_best_runs_only_if_it_is_named(bench):
    unnamed = [registry.default_methods(has_matrix, False) for has_matrix in (False, True)]
    assert "best" not in [*registry.method_names(["all"]), *unnamed[0], *unnamed[1]]
    assert ", best, " in bench("--method bets", status=2)
