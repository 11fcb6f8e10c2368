import csv
import json
import os
from contextlib import chdir
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from conftest import both_models
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import ccs_cli
from ccs_cli import benchmark, register_method
from ccs_cli.bench import protocols, registry, speed, tables
from ccs_cli.bench.compare import compare_files, read_given
from ccs_cli.cli.app import app

HOSTILE = "<b>=1+1.png"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers is gone after it."""
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))


@pytest.fixture
def folder(tmp_path, small):
    (tmp_path / "set").mkdir()
    Image.fromarray(small).save(tmp_path / "set" / HOSTILE)
    Image.fromarray(small[::-1, :64]).save(tmp_path / "set/=2_%.png")
    return str(tmp_path / "set")


@pytest.mark.parametrize("channels", [1, slice(3)])
def test_scores_match_scikit_image(photo, channels):
    a = np.tile(photo[:, :80], (3, 1, 1))[..., channels]
    b = (
        (a + np.random.default_rng(0).normal(0, np.linspace(1, 30, len(a)), a.T.shape).T)
        .clip(0, 255)
        .astype(np.uint8)
    )
    options = {
        "gaussian_weights": True,
        "use_sample_covariance": False,
        "channel_axis": 2 if a.ndim == 3 else None,
    }
    assert protocols.psnr(a, b) == pytest.approx(peak_signal_noise_ratio(a, b), abs=1e-5)
    assert protocols.ssim(a, b) == pytest.approx(structural_similarity(a, b, **options), abs=1e-6)


def test_the_paper_protocol_resizes_or_pads_and_uses_studio_range(tmp_path):
    Image.new("L", (481, 321), 255).save(path := tmp_path / "white.png")
    assert protocols.prepare(path, "set5", "paper").shape == (256, 256)
    padded = protocols.prepare(path, "bsds100", "paper")
    assert padded.shape == (480, 320) and padded[[79, 80, 400, 401], 0] == pytest.approx(
        [16, 235, 235, 16]
    )


@pytest.mark.parametrize("step", [None, 8])
@both_models
def test_bench_agrees_with_real_files(folder, model, step):
    *images, mean = benchmark([folder], [model], ["1/8"], step=step, per_image=True)
    for row in images:
        plane = np.asarray(Image.open(Path(folder, row["image"])).convert("L"))
        data = ccs_cli.encode(plane, "1/8", model=model, step=step, plain=not step).to_bytes()
        assert row["psnr"] == pytest.approx(
            peak_signal_noise_ratio(plane, ccs_cli.decode(data)), abs=1e-3
        )
        assert row["bpp"] == (8 * len(data) / plane.size if step else None)
    assert (
        mean["psnr"] == pytest.approx(np.mean([row["psnr"] for row in images]))
        and mean["images"] == 2
    )
    assert mean["weights"] and mean["version"] and mean["parameters"] > 2e6


def test_ordinary_codecs_are_scored_at_equal_size(folder):
    ours, *others = benchmark(
        [folder], ["multirate", "jpeg", "webp", "avif"], bpps=[2], colour=True, payload_only=True
    )
    assert 1.97 < ours["bpp"] <= 2
    assert [row["bpp"] for row in others] == pytest.approx([2] * 3, abs=0.01)


def test_noise_hurts_and_repeats_with_its_seed(tmp_path, small):
    Image.fromarray(small[:32, :48]).save(tmp_path / "a.png")

    def scores(**options):
        rows = benchmark([str(tmp_path)], ["adaptive", "multirate", "tv"], ["1/4"], **options)
        return np.array([row["psnr"] for row in rows])

    noisy = scores(noise=10)
    assert (noisy < scores() - 1).all() and (noisy == scores(noise=10)).all()


def test_published_figures_appear_only_under_their_protocol_and_missing_weights_are_absent(
    folder, monkeypatch
):
    monkeypatch.setattr("ccs_cli.bench.run.dataset_images", lambda *_: [Path(folder, HOSTILE)])
    for protocol, published in (("paper", 35.11), ("native", None)):
        absent, present = benchmark(["set14"], ["mrccsnet", "initial"], ["1/4"], protocol=protocol)
        assert (absent["psnr"], absent["published_psnr"]) == (
            None,
            published,
        ) and "ccs train" in absent["absent"]
        assert present["psnr"] > 25 and present["published_psnr"] is None


def test_users_methods_come_through_the_api_or_an_entry_point(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_METHODS", {})
    monkeypatch.setattr(registry, "model_names", list)
    ccs_cli.register_method("off-by-one", lambda task: ccs_cli.Outcome(task.image ^ 1))
    (tmp_path / "plugin.py").write_text(
        "import ccs_cli\ndef run(task): return ccs_cli.Outcome(task.image)"
    )
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(
        "[ccs.methods]\nperfect = plugin:run"
    )
    monkeypatch.syspath_prepend(tmp_path)
    rows = json.loads(tables.to_json(list(benchmark([folder], ["all"]))))
    assert [(row["method"], row["psnr"]) for row in rows] == [
        ("off-by-one", pytest.approx(48.1308)),
        ("perfect", None),
    ]


def test_an_interrupted_run_keeps_its_finished_rows(folder, tmp_path, capsys):
    def interrupt(task):
        raise KeyboardInterrupt

    register_method("interrupt", interrupt)
    with pytest.raises(SystemExit) as stop:
        app(
            [
                "bench",
                "--dataset",
                folder,
                "--method",
                "initial,interrupt",
                "--json",
                "-o",
                str(tmp_path / "r.json"),
            ]
        )
    assert stop.value.code == 130
    for text in (capsys.readouterr().out, (tmp_path / "r.json").read_text()):
        assert [row["method"] for row in json.loads(text)] == ["initial"]


def test_names_stay_text_in_every_format(folder):
    rows = list(benchmark([folder], ["initial"], per_image=True))
    assert [row["image"] for row in csv.DictReader(StringIO(tables.to_csv(rows)))] == [
        HOSTILE,
        "'=2_%.png",
        "",
    ]
    latex = tables.render(rows, "latex")
    assert r"\textless{}b\textgreater{}=1+1.png" in latex and r"=2\_\%.png" in latex
    assert r"\<b\>=1+1.png" in tables.render(rows, "markdown")


def test_the_bench_command_prints_and_plots(ccs_here, folder):
    os.rename(folder, "[red]$x_$")
    table = ccs_here(
        "bench",
        "--dataset",
        "[red]$x_$",
        "--ratio",
        "all",
        "--method",
        "initial",
        "--plot",
        "plot.png",
    ).out
    assert table.count("[red]$x_$") == 6 and Image.open("plot.png").width > 500


def test_compare_prints_draws_and_writes_a_page(ccs_here, small):
    Image.fromarray(small[:32, :48]).save(HOSTILE)
    rows = json.loads(
        ccs_here(
            "compare",
            HOSTILE,
            "--ratio",
            "1/8",
            "--as-file",
            "--json",
            "-o",
            "sheet.png",
            "-o",
            "page.html",
        ).out
    )
    by_name = {row["method"]: row for row in rows}
    assert list(by_name) == [
        "adaptive",
        "global",
        "initial",
        "general",
        "tv",
        "bcs-spl",
        "jpeg",
        "webp",
        "avif",
    ]
    assert {row["planes"] for row in rows} == {"RGB"} and by_name["jpeg"]["bpp"] <= by_name[
        "adaptive"
    ]["bpp"]
    page = Path("page.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;=1+1.png" in page and "http" + "://" not in page
    assert Image.open("sheet.png").width > 1000


def test_given_files_are_scored_against_the_first(tmp_path, small, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grey = small[..., 1]
    images = {
        "a": grey,
        "off": grey ^ 1,
        "deep": (grey ^ 1).astype(np.uint16) * 257,
        "narrow": grey[:, :9],
    }
    for name, image in images.items():
        Image.fromarray(image).save(name, "png")
    ccs_cli.encode(grey, "1/16").save("coded")

    def rows(*names):
        return compare_files(
            [read_given(name, ccs_cli.Decoder(), None, 10**6) for name in names], False, "cpu", {}
        ).records

    off, deep, coded = rows("a", "off", "deep", "coded")
    assert off["psnr"] == deep["psnr"] == pytest.approx(48.1308) and coded["ratio"] == 1 / 16
    assert coded["psnr"] == pytest.approx(peak_signal_noise_ratio(grey, ccs_cli.decode("coded")))
    with pytest.raises(ccs_cli.CcsError, match="narrow is 9×75, but a is 90×75"):
        rows("a", "narrow")


def test_the_speed_sweep_runs_every_stage_and_saves_its_records(ccs_here, monkeypatch):
    def run_here(arguments, folder):
        """Starting a process for each stage would take a minute."""
        with chdir(folder):
            ccs_here(*arguments[2:]) if arguments[0] == "-m" else exec(arguments[1], {})

    tiny = speed.Workload(
        small_side=72,  # a smaller image has no file of 1 bit per pixel
        plane_shape=(96, 96),
        photo_shape=(96, 96),
        scene_side=32,
        thumbnail_side=16,
        thumbnails_across=2,
        matrix_side=64,
        max_repeats=0,
        run_python=run_here,
    )
    shares = []
    records = list(speed.measure_speed("cpu", lambda label, done: shares.append(done), tiny))
    stages = [record["stage"] for record in records]
    assert len(set(stages)) == len(stages) and shares[-1] == 1
    assert {"ccs import, 32×32 Walsh", "tv, 32×32", "encode, 4 pages of 16×16"} <= set(stages)
    for record in records:
        assert record["relative"] == record["seconds"] / record["peer_seconds"] > 0

    monkeypatch.setattr(speed, "measure_speed", lambda device, progress: records)
    assert "tifffile with zlib" in ccs_here("bench", "--speed", "-o", "speed.json").out
    assert json.loads(Path("speed.json").read_text()) == records
    assert "does not take --rgb" in ccs_here("bench", "--speed", "--rgb", status=2).err
