import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

ROOT = Path(__file__).parent.parent

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, so each takes one
    os.environ.setdefault("OMP_NUM_THREADS", "1")

both_models = pytest.mark.parametrize("model", ["adaptive", "multirate"])

settings.register_profile("ccs", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("ccs")


def psnr(a, b, peak=255):
    return 10 * np.log10(
        peak**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-12)
    )


@pytest.fixture(scope="session")
def photo():
    return np.asarray(Image.open(ROOT / "docs/coffee.png"))


@pytest.fixture
def small(photo):
    """Neither side is a multiple of a block."""
    return photo[60:135, 200:290].copy()


@pytest.fixture
def ccs(tmp_path, monkeypatch, small):
    """Runs the program in a fresh folder that holds photo.png, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(small).save("photo.png")

    def run(*arguments, status=0, stdin=b"", **options):
        command = [sys.executable, "-m", "ccs_cli", *map(str, arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, timeout=200, **options)
        result.error = result.stderr.decode()
        assert result.returncode == status, result.error
        assert "Traceback" not in result.error
        return result

    return run


@pytest.fixture
def ccs_here(ccs, monkeypatch, capfd):
    """Like `ccs`, but in this process, which is far quicker.

    Returns what was printed, as `.out` and `.err`.
    """
    from ccs_cli import atomic
    from ccs_cli.cli import app

    monkeypatch.setattr(app, "_prepare_process", lambda: None)
    monkeypatch.setattr(atomic, "_claims", {})

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ccs", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            app.main()
        atomic._claims.clear()
        printed = capfd.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return printed

    return run


@pytest.fixture
def bench(ccs_here):
    """Runs `ccs bench`, by default on the folder `set`.

    Returns the records for --json, the one line of an error, or else what was printed.
    """

    def run(options, status=0):
        source = "" if "--from" in options or "--dataset" in options else "--dataset set"
        printed = ccs_here("bench", *f"{source} {options}".split(), status=status)
        if status:
            (line,) = printed.err.splitlines()
            return line
        return json.loads(printed.out) if "--json" in options else printed.out

    return run
