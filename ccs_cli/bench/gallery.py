"""Keeping every reconstruction of a run: `bench --save`."""

import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ccs_cli import Picture
from ccs_cli.atomic import write_atomically
from ccs_cli.bench.records import Record, setting_phrases, varying_settings
from ccs_cli.errors import CcsError, OptionError
from ccs_cli.images.planes import to_eight_bit
from ccs_cli.images.write import write_pictures


def _folder_name(name: str) -> str:
    """A safe name for one folder: "../runs/a.pth" gives runs_a.pth, and "1/16" gives 1_16."""
    return re.sub(r"[^\w.+-]+", "_", name).strip("._") or "_"


def _identity(path: Path) -> tuple[int, int]:
    """What all names of one file have in common."""
    status = path.stat()
    return status.st_dev, status.st_ino


class Gallery:
    """Saves pictures as FOLDER/data set/method/rate/image.png, and FOLDER/data set/original/.

    A case is the blank record of one data set, method and rate.
    """

    def __init__(self, folder: Path, cases: Sequence[Record], overwrite: bool) -> None:
        self.folder = folder
        self.cases = cases
        self.overwrite = overwrite
        self._settings = varying_settings(cases)
        self._saved: set[Path] = set()

    def _paths(self, case: Record, image: Path) -> tuple[Path, Path]:
        """Where the image as the method gets it is saved, and where the reconstruction is."""
        # Other suffixes are kept, so that a.jpg and a.bmp stay apart.
        name = image.name if image.suffix == ".png" else f"{image.name}.png"
        rate = " ".join([case["target"], *setting_phrases(case, self._settings)])
        of_set = self.folder / _folder_name(case["dataset"])
        of_case = of_set / _folder_name(case["method"]) / _folder_name(rate)
        return of_set / "original" / name, of_case / name

    def check(self, images_by_set: Mapping[str, Sequence[Path]], inputs: Iterable[Path]) -> None:
        """Raises, before any work is done, if a picture would replace a file that it must not."""
        protected = set(map(_identity, inputs))
        contents: dict[Path, object] = {}
        for case in self.cases:
            for image in images_by_set[case["dataset"]]:
                original, result = self._paths(case, image)
                for path, content in ((original, image), (result, (image, case))):
                    if path.exists() and _identity(path) in protected:
                        raise OptionError(f"{path} is an input; save to another folder")
                    if contents.setdefault(path, content) != content:
                        raise OptionError(
                            f"two pictures would both be saved as {path}; "
                            "rename an image, set or method"
                        )
                    if path.exists() and not self.overwrite:
                        raise CcsError(f"{path} exists; use -f to overwrite it")
        self.folder.mkdir(parents=True, exist_ok=True)

    def keep(self, case: Record, image: Path, given: np.ndarray, result: np.ndarray) -> None:
        """Saves `result`, and once what the method was `given`. Both are as private as `image`."""
        access = image.stat().st_mode | stat.S_IRWXU
        for path, levels in zip(self._paths(case, image), (given, result), strict=True):
            if path not in self._saved:
                path.parent.mkdir(parents=True, exist_ok=True)
                png = write_pictures([Picture(to_eight_bit(levels))], "png")
                write_atomically(path, png, replace=self.overwrite, access=access)
                self._saved.add(path)
