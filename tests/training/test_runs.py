import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import ccs_cli
from ccs_cli.errors import CcsError, OptionError
from ccs_cli.training import data, loop

CPU = torch.device("cpu")
QUICK = {
    "model": "csnet",
    "recipe": "paper",
    "steps": 2,
    "crop": 32,
    "batch_size": 1,
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch, small):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "plot_log", lambda log, target: None)
    monkeypatch.setattr(data, "_VALIDATION_SIDE", 32)
    Path("photos").mkdir()
    for name in "abc":
        Image.fromarray(small).save(f"photos/{name}.bmp")


def flip_a_bit(path):
    changed = bytearray(path.read_bytes())
    changed[len(changed) // 2] ^= 1
    path.write_bytes(changed)


@pytest.mark.parametrize(
    "change", [flip_a_bit, Path.unlink, lambda path: shutil.copy(path, "photos/d.bmp")]
)
def test_resume_refuses_changed_images_but_not_moved_ones(change):
    assert ccs_cli.train("photos", "w", **QUICK, observer=lambda *_: True) is None
    shutil.copytree("photos", "moved")
    change(Path("photos/b.bmp"))
    with pytest.raises(OptionError, match="not those"):
        ccs_cli.train("photos", "w", **QUICK, resume=True)
    assert ccs_cli.train("moved", "w", **QUICK | {"model": None}, resume=True) == Path("w")


@pytest.mark.parametrize("cut", ["a", "b", "bc", "ac"])  # a is held back
def test_a_cut_file_is_skipped_with_one_notice(cut, monkeypatch):
    monkeypatch.setattr(data, "_REFILL_STEPS", 1)
    for name in "abc":  # too wide to be loaded whole, so that the pool is refilled
        Image.linear_gradient("L").resize((1100, 40)).save(f"photos/{name}.bmp")
    for name in cut:
        path = Path(f"photos/{name}.bmp")
        path.write_bytes(path.read_bytes()[:3000])
    notices = []
    assert ccs_cli.train("photos", "w", **QUICK, notify=notices.append).exists()
    assert [notice.split(":")[0] for notice in sorted(notices)] == [
        f"skipping {Path('photos', x)}.bmp" for x in cut
    ]


def test_a_folder_with_nothing_readable_is_an_error():
    with (
        pytest.raises(CcsError, match="none of the training images"),
        pytest.warns(match="--max-pixels"),
    ):
        ccs_cli.train("photos", "w", **QUICK, max_pixels=10)


@pytest.mark.parametrize(
    ("dtype", "unit", "pool"), [("uint8", 51, 10**5), ("uint16", 900, 10**5), ("uint8", 51, 4000)]
)
def test_every_page_of_a_stack_is_used_on_one_scale(monkeypatch, dtype, unit, pool):
    monkeypatch.setattr(data, "POOL_PIXELS", pool)
    pages = np.arange(6)[:, None, None] * np.full((40, 40), unit)
    tifffile.imwrite("stack.tif", pages.astype(dtype), photometric="minisblack")
    crops, seen = data.Crops([Path("stack.tif")], 32, False, 0, CPU), set()
    for step in range(0, 20 * data._REFILL_STEPS, data._REFILL_STEPS):
        crops.prepare(step)
        seen |= set((255 * crops(32, 32)[:, 0, 0, 0]).round().tolist())
    assert seen == set(range(0, 256, 51))


@pytest.mark.parametrize(
    "options",
    [
        {"model": "mrccsnet", "ratio": 0.1},
        {"model": "rkccsnet", "ratio": "1/3"},
        {"model": "multirate", "ratio": "1/4"},
        {"steps": 0},
        {"crop": 33},
        {"recipe": "slow"},
        {"storage": "int4"},
    ],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(OptionError, match=next(reversed(options))):
        ccs_cli.train("photos", "w", **QUICK | options)
    assert not list(Path().glob("w*"))


def test_train_leaves_its_callers_process_and_files_alone():
    def state():
        denormal = torch.tensor(1e-39) * 0.5
        return torch.get_rng_state().tolist(), torch.backends.cudnn.benchmark, denormal.item()

    before = state()
    with torch.no_grad():
        weights = ccs_cli.train("photos", "w", **QUICK)
    assert state() == before
    with pytest.raises(CcsError, match="exists"):
        ccs_cli.train("photos", "w", **QUICK)
    with pytest.raises(CcsError, match="is an input"):
        ccs_cli.train("photos", "./w", **QUICK, init=weights, force=True)
