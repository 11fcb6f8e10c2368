import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, psnr
from PIL import Image

import ccs_cli
from ccs_cli import limits
from ccs_cli.bench import registry
from ccs_cli.codec import table
from ccs_cli.images.datasets import local_copy

PAGES = [
    *ROOT.glob("*.md"),
    *(page for folder in ("docs", "formats", "weights") for page in ROOT.glob(f"{folder}/*.md")),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


@pytest.fixture
def workspace(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("photo.png", "photos/a.png", "docs/coffee.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(photo[:96, 200:312]).save(name)


@pytest.mark.parametrize(
    ("pages", "made"),
    [
        (["README.md"], "coffee.decoded.png"),
        (["docs/codec.md", "docs/images.md", "docs/benchmarks.md"], "decoded/a.decoded.png"),
    ],
)
def test_shell_examples_run(ccs_here, workspace, pages, made):
    """A lone command runs in this process, which is far quicker."""
    script = "".join(
        block for page in pages for block in blocks(page, "sh") if "pytest" not in block
    )
    for line in script.replace("pip install . && ", "").replace(" && ", "\n").splitlines():
        if pages != ["README.md"] and line in "".join(blocks("README.md", "sh")).splitlines():
            continue
        program, *arguments = shlex.split(line, comments=True)
        if program == "ccs" and not set(line) & set("|<>*$"):
            ccs_here(*arguments)
        else:
            subprocess.run(["bash", "-eo", "pipefail", "-c", line], check=True, timeout=200)
    assert Image.open(made).size == (112, 96)


@pytest.mark.parametrize(("page", "printed"), [("api", "bicubic"), ("benchmarks", "1/10")])
def test_python_examples_run(workspace, monkeypatch, capsys, page, printed):
    monkeypatch.setattr(registry, "_METRICS", dict(registry._METRICS))
    monkeypatch.setattr(table, "_registered", {})
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    exec("\n".join(blocks(f"docs/{page}.md", "python")), {"__name__": "examples"})
    assert printed in capsys.readouterr().out
    if page == "api":
        assert Path("small.ccs").exists()


def follow(ccs_here, *pages):
    """Runs the pages' blocks of code in turn, and returns their variables."""
    variables = {}
    text = "".join((ROOT / f"docs/{page}.md").read_text("utf-8") for page in pages)
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.S):
        if language == "python":
            exec(block, variables)
            continue
        for line in block.splitlines():
            ccs_here(*line.split()[1:])
    return variables


def test_the_block_camera_gets_a_clean_sky(workspace, ccs_here):
    if not (local := local_copy("block-camera")):
        pytest.skip("needs the files of docs/block-camera.md in $CCS_DATA_DIR/block-camera")
    for path in local.glob("*.mat"):  # pooch downloads no file that is there and is right
        shutil.copyfile(path, path.name)
    follow(ccs_here, "block-camera")
    upright = np.rot90(Image.open("boat.png")).astype(float)
    sky = upright[8:50, 45:105]
    assert np.ptp(upright) > 200 and sky.mean() > 120
    assert np.diff(sky, 2).std() < 2  # with the noise of the dark blocks it is over 5


def test_the_single_pixel_camera_takes_a_picture(workspace, ccs_here):
    variables = follow(ccs_here, "sensors", "accuracy", "reconstruct")
    seen, scene = np.asarray(Image.open("camera.png")), variables["scene"]
    assert psnr(seen, 255 * (scene - scene.min()) / np.ptp(scene)) > 25
    checked = variables["checked"]
    true_psnr = psnr(checked.picture.pixels / 0.002, scene, np.ptp(scene))
    assert checked.estimated_psnr == pytest.approx(true_psnr, abs=3) and Path("map.png").exists()
    assert psnr(variables["picture"], scene, 1) > 28
    assert psnr(ccs_cli.decode("adaptive.ccs"), scene, 1) > 30
    assert psnr(variables["pixels"], Image.open("photo.png").convert("L")) > 30


def test_the_manual_says_that_faint_texture_is_smoother_than_in_jpeg():
    page = (ROOT / "docs/codec.md").read_text("utf-8")
    assert re.search(r"quality 75, skin and other faint texture .*smoother than in a JPEG", page)


def test_the_manual_states_the_limits_that_hold():
    page = (ROOT / "docs/codec.md").read_text("utf-8")
    assert f"| Pages | {limits.MAX_PAGES:,} |" in page
    assert f"| Colour profile | {limits.MAX_PROFILE >> 20} MiB |" in page


def test_the_tables_are_those_of_the_result_files():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert runpy.run_path(ROOT / "docs/tables.py")["rewritten"](page) == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for path in ROOT.glob("ccs_cli/**/__init__.py")
    }
    assert set(listed) == found | {"ccs_cli.weights"}
