"""Named data sets: found under $CCS_DATA_DIR, or downloaded once from pinned commits and checked."""

import json
import os
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ccs_cli.errors import CcsError
from ccs_cli.images.folders import list_images

if TYPE_CHECKING:
    from requests import Session

HOST = "https://raw.githubusercontent.com"
TEST_SETS = ("set5", "set14", "set11", "bsds100", "cbsd68", "urban100")
_BUSY = (429, 500, 502, 503, 504)
_RETRIES_IF_BUSY = 7  # without Retry-After, the waits double from 2 s and add up to two minutes
_RETRIES_IF_CUT = 3
_LONGEST_WAIT, _TIMEOUT = 120, 30  # seconds


def sources() -> dict[str, Any]:
    return dict(json.loads(files(__package__).joinpath("datasets.json").read_bytes()))


def _cache(name: str) -> Path:
    import pooch

    return Path(pooch.os_cache("ccs"), name)


def _patient_session() -> "Session":
    """Waits and asks again while the server is busy, but gives up at once if it cannot be reached."""
    from requests import Session
    from requests.adapters import HTTPAdapter, Retry

    retry = Retry(
        _RETRIES_IF_BUSY, connect=0, other=0, status_forcelist=_BUSY, backoff_factor=1, retry_after_max=_LONGEST_WAIT
    )
    session = Session()
    session.mount(HOST, HTTPAdapter(max_retries=retry))
    return session


def _fetch(session: "Session", url: str, temporary: str, _: object) -> None:
    """A downloader for pooch, which tries again after a wrong checksum or an error of requests."""
    try:
        response = session.get(url, timeout=_TIMEOUT, stream=True)
        response.raise_for_status()
    except OSError as error:  # up to here, the session has tried as often as is of use
        raise ConnectionError from error
    Path(temporary).write_bytes(response.content)


def _download(name: str, source: dict[str, Any], progress: Callable[[float], None]) -> list[Path]:
    """Files that are in the cache with the right SHA-256 stay."""
    import pooch

    address = f"{HOST}/{source['github']}/{source['commit']}"
    urls = {PurePosixPath(remote).name: f"{address}/{remote}" for remote in source["sha256"]}
    checksums = dict(zip(urls, source["sha256"].values(), strict=True))
    cache = pooch.Pooch(_cache(name), address, checksums, urls, retry_if_failed=_RETRIES_IF_CUT)
    pooch.get_logger().setLevel("WARNING")
    with _patient_session() as session:
        for number, file in enumerate(urls, 1):
            try:
                cache.fetch(file, downloader=partial(_fetch, session))
            except (OSError, ValueError) as error:
                cause = "fails its checksum" if "does not match" in str(error) else "cannot be downloaded"
                raise CcsError(
                    f"{urls[file]} {cause}; run again to go on from there, or put the "
                    f"{len(urls)} images of {name} in $CCS_DATA_DIR/{name}/ or in {_cache(name)}"
                ) from error
            progress(number / len(urls))
    return sorted(_cache(name) / file for file in urls)


def dataset_name(dataset: str) -> str:
    """The standard spelling of a named set; a folder stays as it is."""
    return dataset.lower() if dataset.lower() in sources() else dataset


def dataset_folder(dataset: str) -> str:
    """Where a named set is, or will be once downloaded. Any other name stays as it is."""
    name, root = dataset_name(dataset), os.environ.get("CCS_DATA_DIR")
    if name not in sources():
        return dataset
    return str(Path(root, name) if root and Path(root, name).is_dir() else _cache(name))


def dataset_images(dataset: str, progress: Callable[[float], None] = lambda done: None) -> list[Path]:
    """The images of a named set, or of any folder. A folder with a set's name is written `./set5`."""
    known, name = sources(), dataset_name(dataset)
    folder = Path(dataset_folder(dataset))
    if name in known and folder == _cache(name):
        return _download(name, known[name], progress)
    if not folder.is_dir():
        raise CcsError(f"'{dataset}' is neither a folder nor one of {', '.join(known)}")
    paths = list_images(folder)
    if name in known and len(paths) != len(known[name]["sha256"]):
        raise CcsError(f"{folder} holds {len(paths)} images, but {name} has {len(known[name]['sha256'])}")
    if not paths:
        raise CcsError(f"there are no images in {folder}")
    return paths
