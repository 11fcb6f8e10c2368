import json
import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.metrics import structural_similarity

from ccs_cli import CcsError, Outcome, Task, benchmark, encode, register_method
from ccs_cli.bench import registry
from ccs_cli.bench.bd_rate import bd_rate
from ccs_cli.bench.paper_table import paper_table
from ccs_cli.bench.scoring import blank_record, score
from ccs_cli.bench.speed import grey_plane
from ccs_cli.bench.tables import render
from ccs_cli.cli.app import app
from ccs_cli.codec.models import find_weights
from ccs_cli.images.density import draw_density


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers is gone after it."""
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))


def row(method, sensing, rate, psnr, ssim=0.9, **changes):
    task = (
        Task(np.empty((0, 0)), Fraction(rate))
        if isinstance(rate, str)
        else Task(np.empty((0, 0)), bpp=rate)
    )
    base = {"dataset": "set11", "image": None, "scale": 1} | blank_record(
        method, task, "native", {}
    )
    return base | {"sensing": sensing, "psnr": psnr, "ssim": ssim, "bpp": task.bpp} | changes


def lines(rows):
    """The Markdown table's cells from the sensing on, by method."""
    text = render(rows, "markdown", paper_table)
    cells = [
        [cell.strip() for cell in line.split("|")[2:-1]]
        for line in text.splitlines()
        if line.startswith("|")
    ]
    return {name: rest for name, *rest in cells}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        app(list(map(str, arguments)))
    assert stop.value.code == 0


@pytest.fixture
def folder(tmp_path, small, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    Image.fromarray(small).save("set/a.png")
    Image.fromarray(small[::-1]).save("set/a.bmp")
    register_method("near", lambda task: Outcome(task.image ^ 1, sensing="fixed"))
    return "set"


def test_an_adaptive_row_never_takes_the_bold_from_fixed_sensing():
    rows = [row("ours", "adaptive", "1/10", 40.0), row("ours", "adaptive", "1/4", 35.0)]
    rows += [row("a", "fixed", "1/10", 30.0, 0.8), row("b", "fixed", "1/10", 29.0, 0.85)]
    table = lines(rows)
    assert table["method"] == ["sensing", "10%", "25%"]
    assert table["IDM (published)"] == ["fixed", "**32.92**", ""]
    assert table["ProxUnroll (published)"] == ["fixed", "32.55", "**37.35**"]
    assert table["CASNet (published)"] == ["adaptive", "30.36", "**35.67**"]
    assert table["ours"] == ["adaptive", "**40.00**/0.9000", "35.00/0.9000"]
    assert table["b"][1] == "29.00/0.8500"  # the published SSIMs are unknown
    alone = lines([each | {"dataset": "mine"} for each in rows])
    assert [alone[name][1] for name in ("ours", "a", "b")] == [
        "40.00/0.9000",
        "**30.00**/0.8000",
        "29.00/**0.8500**",
    ]
    assert "MR-CCSNet+ (published)" not in table  # it has a figure at 50% only
    assert "Guaishou74851/IDM for IDM" in render(rows, "markdown", paper_table)


@pytest.mark.parametrize(
    "change", [{"noise": 2}, {"step": 4}, {"as_file": True}, {"scale": 0.5}, {"planes": "RGB"}]
)
def test_published_rows_need_their_own_conditions(change):
    assert (
        "published"
        not in render(
            [row("ours", "fixed", "1/4", 30.0, **change)], "markdown", paper_table
        ).lower()
    )


def test_at_a_size_all_compete_but_those_over_it():
    rows = [
        row("ours", "every row", 0.5, 30.0),
        row("avif", "none", 0.5, 31.0),
        row("jpeg", "none", 0.5, 32.0, bpp=0.7),
    ]
    assert [lines(rows)[name][1].split("/")[0] for name in ("ours", "avif", "jpeg")] == [
        "30.00",
        "**31.00**",
        "32.00",
    ]
    text = render(rows, "markdown", paper_table)
    assert "jpeg took 0.700 bpp for 0.5 bpp" in text and "not compressed sensing" in text


def test_names_stay_text_in_a_latex_table_and_its_notes():
    rows = [row("a_b\n\\input{x}", None, "1/64", 31.0, ratio=0.0145), row("c", None, "1/64", 30.0)]
    latex = render(rows, "latex", paper_table)
    name = r"a\_b\textbackslash{}n\textbackslash{}input\{x\}"
    assert name + r" & not stated & \textbf{31.00}/\textbf{0.9000} \\" in latex
    assert "took 1.45% for 1/64" in latex and r"\input" not in re.sub(r"(?m)^%.*", "", latex)


@given(st.lists(st.floats(0.5, 4), min_size=2, max_size=6), st.floats(0.3, 3), st.floats(-0.2, 0.2))
def test_bd_rate_finds_a_constant_factor_in_rate(gaps, factor, shift):
    psnrs = 25 + np.cumsum(gaps)
    anchor = [(2 ** (psnr / 6), psnr) for psnr in psnrs]
    curve = [(factor * 2 ** (psnr / 6), psnr) for psnr in psnrs[::-1] + shift]
    assert bd_rate(curve, anchor) == pytest.approx(factor - 1, abs=1e-9)


def test_bd_rate_skips_useless_points_and_needs_a_shared_range():
    anchor = [(1, 30), (2, 33)]
    assert bd_rate(
        [(0.5, 30), (0.5, 30), (1, 33), (2, 32), (9, math.inf)], anchor
    ) == pytest.approx(-0.5)
    assert bd_rate([(1, 34), (2, 36)], anchor) is None and bd_rate([(1, 31)], anchor) is None


def test_a_size_run_gives_bd_rates_and_luma_ssim(folder, capsys):
    sizes = "--dataset", folder, "--rgb", "--bpp", "1.5,3", "--method", "webp", "--bd-rate", "jpeg"
    run("bench", *sizes, "--paper-table", "-o", "rows.json", "-o", "table.tex")
    rows = json.loads(Path("rows.json").read_text())
    webp, jpeg = ([(each["bpp"], each["psnr"]) for each in pair] for pair in (rows[:2], rows[2:]))
    assert [each["bd_rate"] for each in rows] == [bd_rate(webp, jpeg)] * 2 + [0, 0] and rows[0][
        "bd_rate"
    ] < 0
    for text in (capsys.readouterr().out, Path("table.tex").read_text()):
        assert f"{rows[0]['luma_ssim']:.4f}" in text and f"{100 * rows[0]['bd_rate']:.1f}" in text


def test_luma_ssim_is_that_of_the_luma(small):
    noisy = (
        (small + np.random.default_rng(0).normal(0, 9, small.shape)).clip(0, 255).astype(np.uint8)
    )
    lumas = [image @ [0.299, 0.587, 0.114] for image in (small, noisy)]
    expected = structural_similarity(
        *lumas, data_range=255, gaussian_weights=True, use_sample_covariance=False
    )
    assert score(Task(small), Outcome(noisy), {})["luma_ssim"] == pytest.approx(expected, abs=1e-6)


def test_save_keeps_every_reconstruction_and_replaces_nothing_unasked(folder, small):
    def save(dataset, **options):
        return list(
            benchmark([dataset], ["near"], ["1/4", "1/8"], colour=True, save="out", **options)
        )

    save(folder)
    saved = sorted(path.relative_to("out/set").as_posix() for path in Path("out").rglob("*.png"))
    assert saved == [
        f"{place}/{name}"
        for place in ("near/1_4", "near/1_8", "original")
        for name in ("a.bmp.png", "a.png")
    ]
    assert (np.asarray(Image.open("out/set/near/1_8/a.png")) == small ^ 1).all()
    with pytest.raises(CcsError, match="exists"):
        save(folder, overwrite=False)
    Path("out/linked/near").mkdir(parents=True)
    Path("out/linked/near/1_4").symlink_to(Path(folder).resolve())
    Path("linked").symlink_to(folder)
    with pytest.raises(CcsError, match="is an input"):
        save("linked")


def test_a_density_map_keeps_its_cells_in_place():
    picture = draw_density(np.array([[0, 1], [1 / 16, 1 / 4]]), 20, 17, 16)
    assert (
        picture.shape == (20, 17, 3)
        and (picture[:16, :16] == 0).all()
        and (picture[:16, 16:] == 255).all()
    )
    assert (picture[16:, :16].argmax(2) == 2).all() and (
        picture[16:, 16:].argmax(2) == 1
    ).all()  # blue, green


def test_compare_shows_the_map_that_an_outcome_carries(folder):
    def mapped(task):
        return Outcome(task.image ^ 1, sensing="adaptive", density=np.full((5, 6), 1 / 4), cell=16)

    def green_pixels(name):
        return (
            (np.asarray(Image.open(name))[..., :3] == draw_density(np.full((1, 1), 1 / 4), 1, 1))
            .all(2)
            .sum()
        )

    register_method("mapped", mapped)
    run("compare", "set/a.png", "--method", "mapped", "-o", "sheet.png", "-o", "page.html")
    page = Path("page.html").read_text()
    assert "mapped (adaptive sensing)" in page and "where the measurements went" in page
    assert green_pixels("sheet.png") > 10_000

    register_method("again", mapped)
    run("compare", "set/a.png", "--method", "mapped,again", "-o", "twice.html")
    page = Path("twice.html").read_text()
    assert "mapped: where the measurements went" in page and "again: where" not in page


def test_damaged_weights_end_the_run_and_a_missing_rate_does_not(folder):
    data = find_weights("csnet").path.read_bytes()
    Path("zeroed.safetensors").write_bytes(data[: len(data) // 20].ljust(len(data), b"\0"))
    with pytest.raises(CcsError, match=r"zeroed.safetensors is damaged"):
        next(benchmark([folder], ["near", "zeroed.safetensors"]))
    (lacking,) = benchmark([folder], ["multirate"], qualities=[75])
    assert "quality" in lacking["absent"] and lacking["target"] == "quality 75"


def test_codecs_get_the_bytes_of_the_first_network(folder, small):
    rows = benchmark([folder], ["jpeg", "csnet"], as_file=True, colour=True, per_image=True)
    jpeg, network = next(rows), encode(small[::-1], model="csnet")
    assert (jpeg["image"], jpeg["sensing"], jpeg["sized_by"]) == ("a.bmp", "none", "csnet")
    assert jpeg["bpp"] == pytest.approx(8 * len(network.to_bytes()) / small[..., 0].size)


def test_the_timed_plane_repeats_no_photo_and_is_sharp():
    tiles = (
        grey_plane(2000, 1000)
        .reshape(5, 400, 2, 500)
        .swapaxes(1, 2)
        .reshape(10, 400, 500)
        .astype(float)
    )
    assert np.abs(np.corrcoef(tiles.reshape(10, -1)) - np.eye(10)).max() < 0.5
    assert np.diff(tiles, 2).std((1, 2)).min() > 5
