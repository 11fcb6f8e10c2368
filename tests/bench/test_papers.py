"""What a paper needs: metrics, labels, plots, saved rows and insets, with quick methods."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from ccs_cli import CcsError, Outcome, benchmark, register_method
from ccs_cli.bench import figures, plots, registry, saved, tables
from ccs_cli.bench.paper_table import paper_table
from ccs_cli.bench.registry import register_metric


def mae(reference, image):
    return np.abs(reference.astype(float) - image).mean()


def off_by(factor):
    """Its error grows with the noise, and falls with the bits."""

    def method(task):
        error = factor * (1 + task.noise) * 4 / (task.bpp or 4)
        size = task.bpp and int(task.bpp * task.pixels / 8)
        return Outcome(task.image + error, size=size, sensing="fixed", tune=task.tune)

    return method


@pytest.fixture(autouse=True)
def folder(ccs_here, small, monkeypatch):
    Path("set").mkdir()
    Image.fromarray(small[:32, :48] // 2).save("set/a.png")
    for name in ("_METHODS", "_METRICS"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))
    register_method("good", off_by(1))
    register_method("poor", off_by(2))
    register_metric("mae", mae, lower_is_better=True)


@pytest.fixture
def drawn(monkeypatch):
    """The figures of plots, which are not rendered."""
    kept = []
    monkeypatch.setattr(
        plots, "figure_bytes", lambda figure, suffix, dpi: kept.append(figure) or b""
    )
    return kept


def test_a_users_metric_has_its_column_its_best_and_its_bd_rate(bench):
    options = "--method good,poor --bpp 1,2,4 --metric psnr,mae --bd-rate poor"
    rows = bench(options + " --json")
    assert [row["mae"] for row in rows] == [4, 2, 1, 8, 4, 2]
    assert rows[0]["bd_rate:mae"] == pytest.approx(-0.5, abs=0.03)  # three points are interpolated
    text = bench(options + " --paper-table --format markdown")
    assert (
        "/**4.0000** |" in text
        and "/8.0000 |" in text
        and "BD-rate by mae" in text
        and "PSNR/SSIM/mae" in text
    )


def test_a_metric_is_interpolated_for_a_codec_and_empty_for_a_small_image(bench):
    low, high = bench("--method jpeg --bpp 3,3.01 --metric ssimulacra2,ms-ssim --json")
    assert 0 < abs(high["ssimulacra2"] - low["ssimulacra2"]) < 1 and low["ms-ssim"] is None
    assert "no MS-SSIM where an image is too small" in bench("--method good --metric ms-ssim")


def test_a_metric_comes_through_an_entry_point(bench, tmp_path, monkeypatch):
    Path("scores.py").write_text(
        "def peak(a, b): return (b - a).max()\npeak.lower_is_better = True"
    )
    Path("scores-1.dist-info").mkdir()
    Path("scores-1.dist-info/entry_points.txt").write_text(
        "[ccs.metrics]\npeak = scores:peak\nlost = scores:lost"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (row,) = bench("--method poor --metric peak --json")
    assert (row["peak"], row["lower_is_better"]) == (2, "peak")
    assert "'lost' does not load" in bench("--method good --metric lost", 1)
    assert "ms-ssim, ssimulacra2, mae, lost, peak" in bench("--method good --metric msssim", 2)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda a, b: a - b, "one number"),
        (lambda a, b: np.nan, "returned nan"),
        (lambda a: 0, "TypeError"),
    ],
)
def test_a_bad_metric_gets_one_line(bench, measure, message):
    register_metric("bad", measure)
    assert message in bench("--method good --metric bad", 1)


def test_a_metric_cannot_take_the_name_of_any_field(bench):
    for name in [
        *bench("--method good --bpp 1,2 --metric mae --bd-rate good --json")[0],
        "a,b",
        "",
    ]:
        with pytest.raises(CcsError, match="taken or cannot"):
            register_metric(name, mae)


def test_a_noise_run_is_plotted_against_the_noise(bench, drawn):
    bench("--method good,poor --noise 0,5,10 --metric mae --label good=Ours/v2 --plot noise.png")
    psnr, error = drawn[0].axes
    assert "noise" in psnr.get_xlabel() and error.lines[0].get_xydata().tolist() == [
        [0, 1],
        [5, 6],
        [10, 11],
    ]
    assert [line.get_label() for line in psnr.lines] == [
        "Ours/v2 (fixed sensing)",
        "poor (fixed sensing)",
    ]
    bench("--method good --ratio 1/4,1/8 --noise 0,5 --plot ratio.png")
    assert [line.get_xdata().tolist() for line in drawn[1].axes[0].lines] == [[0.125, 0.25]] * 2


@pytest.mark.parametrize("layout", ["", "--paper-table"])
def test_saved_rows_give_the_table_of_one_run(bench, layout):
    bench("--method good --bpp 4,1 --metric mae -o a.json")
    bench("--method good --bpp 1,2 --metric mae -o b.json")
    bench("--method poor --bpp 1,2,4 --metric mae -o c.json")
    Path("c.json").write_text(Path("c.json").read_text(), "utf-16")  # as PowerShell's > saves it
    output = f"--bd-rate poor --label good=Ours --format latex {layout}"
    whole = bench(f"--method good,poor --bpp 1,2,4 --metric mae {output}")
    assert bench(f"--from a.json b.json --from c.json {output}") == whole and "Ours" in whole
    assert [row["method"] for row in bench("--from a.json c.json --method poor --json")] == [
        "poor"
    ] * 3


def test_saved_rows_keep_tunings_apart_and_join_metrics(bench):
    bench("--method good --bpp 1 --tune eye -o eye.json")
    bench("--method good --bpp 1 --tune psnr -o psnr.json")
    bench("--method good --bpp 1 --tune psnr --metric mae -o mae.json")
    rows = bench("--from eye.json psnr.json mae.json --json -o all.csv")
    assert [(row["method"], row.get("mae")) for row in rows] == [
        ("good-eye", None),
        ("good-psnr", 4),
    ]
    assert "needs --bpp or --quality" in bench("--tune eye", 2) and "takes eye or psnr" in bench(
        "--bpp 1 --tune x", 2
    )


def test_a_row_says_how_it_was_tuned():
    def tunings(**options):
        return [row["tune"] for row in benchmark(["set"], ["initial", "avif"], bpps=[6], **options)]

    assert tunings() == ["eye", "eye"] and tunings(tune="psnr") == ["psnr", "eye"]


def test_the_rows_of_earlier_versions_open():
    for path in (ROOT / "docs/results").glob("*.json"):
        if path.stem not in ("speed", "estimates"):  # these hold no rows of scores
            assert len(saved.read_records([path])) == len(json.loads(path.read_bytes()))


@pytest.mark.parametrize(
    "option", ["--protocol paper", "--rgb", "--scale 0.5", "--payload-only", "--as-file"]
)
def test_protocols_are_not_mixed(bench, option):
    bench("--method good -o a.json")
    bench(f"--method poor {option} -o b.json")
    line = bench("--from a.json b.json -o table.tex", 1)
    assert (
        option.split()[0] in line
        and "a.json" in line
        and "b.json" in line
        and not Path("table.tex").exists()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: "[{", "not JSON"),
        (lambda row: "[" * 100_000, "not JSON"),
        (lambda row: row, "no list of rows"),
        (lambda row: [row, 3], "row 2 is not valid"),
        (lambda row: [{"stage": "decode"}], "missing required field `dataset`"),
        (lambda row: [row | {"psnr": "31"}], "got `str` - at `$.psnr`"),
        (lambda row: [row | {"ssim": float("nan")}], "at `$.ssim`"),
        (lambda row: [row | {"target": "0 bpp"}], "at `$.target`"),
        (lambda row: [row | {"psnr": 20}], "different results for good at 1/16"),
        (lambda row: [row | {"method": "x", "images": 9}], "number of images in set"),
    ],
)
def test_bad_saved_rows_get_one_line(bench, change, message):
    changed = change(bench("--method good -o a.json --json")[0])
    Path("b.json").write_text(changed if isinstance(changed, str) else json.dumps(changed))
    assert message in bench("--from a.json b.json", 1)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--from a.json --noise 0", 2, "does not take --noise"),
        ("--from a.json --method poor", 2, "no method 'poor'"),
        ("--from a.json --bd-rate jpeg", 2, "one of the methods"),
        ("--from a.json -f -o a.json", 1, "is an input"),
        ("--from none.json", 1, "No such file"),
        ("--method good poor", 2, "follows no option"),
        ("--method good --label god=Ours", 2, "the names are good"),
    ],
)
def test_bad_options_get_one_line(bench, options, status, message):
    bench("--method good -o a.json")
    assert message in bench(options, status)


VALUES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("1/0. bp,ma", max_size=6)
    | st.just([])
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted({*saved.FIELDS, "mae"})), VALUES)
def test_any_saved_row_is_refused_or_shown(key, value):
    first, second = benchmark(["set"], ["good"], bpps=[1, 2], metrics=["mae"])
    Path("rows.json").write_text(json.dumps([first | {key: value}, second]))
    try:
        rows = saved.read_records([Path("rows.json")])
    except CcsError as error:
        assert "rows.json" in str(error)
    else:
        assert all(
            "good" in tables.render(rows, "latex", layout)
            for layout in (tables.record_table, paper_table)
        )


def test_a_pdf_figure_holds_the_very_pixels_of_each_inset(ccs_here, monkeypatch):
    kept, save = [], figures.figure_bytes
    monkeypatch.setattr(
        figures,
        "figure_bytes",
        lambda figure, *rest, **more: kept.append(figure) or save(figure, *rest, **more),
    )
    labels = "--label", "good=Ours $1/16$", "--label", "original=Truth"
    ccs_here(
        "compare",
        "set/a.png",
        "--method",
        "good",
        "--zoom",
        "30,8,18,24",
        *labels,
        "-o",
        "figure.pdf",
    )
    region = np.asarray(Image.open("set/a.png"))[8:32, 30:48]
    truth, ours = (panel.images[0].get_array() for panel in kept[0].axes[1::2])
    assert np.array_equal(truth, region) and np.array_equal(ours, region + 1)
    assert [text.get_text().split("\n")[0] for text in kept[0].texts] == ["Truth", "Ours $1/16$"]
    pdf = Path("figure.pdf").read_bytes()
    assert len(re.findall(rb"/Width 18\s+/Height 24", pdf)) == 2 and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--zoom 1,2,3 -o f.pdf", "X,Y,W,H"),
        ("--zoom -1,2,3,4 -o f.pdf", "X,Y,W,H"),
        ("--zoom 40,0,9,9 -o f.pdf", "past the 48×32 picture"),
        ("--zoom 0,0,0,9 -o f.pdf", "holds no pixels"),
        ("--zoom 0,0,9,9", "needs a picture"),
        ("--label Ours", "NAME=TEXT"),
    ],
)
def test_a_bad_zoom_or_label_gets_one_line(ccs_here, options, message):
    (line,) = ccs_here(
        "compare", "set/a.png", "--method", "good", *options.split(), status=2
    ).err.splitlines()
    assert message in line


def test_the_general_decoder_names_its_weights_and_takes_a_file_of_them():
    file = str(ROOT / "weights/global.safetensors")
    bundled, given, model = benchmark(["set"], ["general", file, "global"], matrix="gaussian")
    assert bundled["weights"] and bundled["sensing"] == "fixed" and "use general" in model["absent"]
    assert all(bundled[key] == given[key] for key in ("psnr", "weights", "parameters"))
