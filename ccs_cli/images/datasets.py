"""Named data sets, and other files that ccs does not ship: found under $CCS_DATA_DIR, or downloaded once."""

import json
import os
from collections.abc import Callable
from functools import partial
from hashlib import sha1, sha256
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


def _git_blob_sha1(data: bytes) -> str:
    return sha1(b"blob %d\0" % len(data) + data).hexdigest()


_DIGESTS = {"sha256": lambda data: sha256(data).hexdigest(), "git_blob_sha1": _git_blob_sha1}


class _ChecksumError(ValueError):
    pass


def _fetch(session: "Session", is_right: Callable[[bytes], bool], url: str, temporary: str, _: object) -> None:
    """A downloader for pooch, which tries again after a ValueError or an error of requests."""
    try:
        response = session.get(url, timeout=_TIMEOUT, stream=True)
        response.raise_for_status()
    except OSError as error:  # up to here, the session has tried as often as is of use
        raise ConnectionError from error
    if not is_right(response.content):
        raise _ChecksumError
    Path(temporary).write_bytes(response.content)


def download(
    name: str, source: dict[str, Any], progress: Callable[[float], None], local: Path | None = None
) -> list[Path]:
    """The files of `source`, each checked. Those that are right in the cache stay. A `local` folder is only checked.

    pooch knows no git hashes, so all checking is done here.
    """
    import pooch

    (kind,) = source.keys() & _DIGESTS.keys()
    address = f"{HOST}/{source['github']}/{source['commit']}"
    urls = {PurePosixPath(remote).name: f"{address}/{remote}" for remote in source[kind]}
    checksums = dict(zip(urls, source[kind].values(), strict=True))
    cache = pooch.Pooch(_cache(name), address, dict.fromkeys(urls), urls, retry_if_failed=_RETRIES_IF_CUT)
    pooch.get_logger().setLevel("WARNING")

    def is_right(file: str, data: bytes) -> bool:
        return _DIGESTS[kind](data) == checksums[file]

    paths = [(local or _cache(name)) / file for file in urls]
    with _patient_session() as session:
        for number, path in enumerate(paths, 1):
            if path.is_file() and is_right(path.name, path.read_bytes()):
                continue
            if local:
                raise CcsError(f"{path} is missing, or is not the file at {urls[path.name]}")
            try:
                path.unlink(missing_ok=True)
                cache.fetch(path.name, downloader=partial(_fetch, session, partial(is_right, path.name)))
            except (OSError, ValueError) as error:
                cause = "fails its checksum" if isinstance(error, _ChecksumError) else "cannot be downloaded"
                raise CcsError(
                    f"{urls[path.name]} {cause}; run again to go on from there, or put the "
                    f"{len(urls)} files of {name} in $CCS_DATA_DIR/{name}/ or in {_cache(name)}"
                ) from error
            progress(number / len(urls))
    return sorted(paths)


def local_copy(name: str) -> Path | None:
    """The folder of that name in $CCS_DATA_DIR, if there is one."""
    root = os.environ.get("CCS_DATA_DIR")
    return Path(root, name) if root and Path(root, name).is_dir() else None


def dataset_name(dataset: str) -> str:
    """The standard spelling of a named set; a folder stays as it is."""
    return dataset.lower() if dataset.lower() in sources() else dataset


def dataset_folder(dataset: str) -> str:
    """Where a named set is, or will be once downloaded. Any other name stays as it is."""
    name = dataset_name(dataset)
    return str(local_copy(name) or _cache(name)) if name in sources() else dataset


def dataset_images(dataset: str, progress: Callable[[float], None] = lambda done: None) -> list[Path]:
    """The images of a named set, or of any folder. A folder with a set's name is written `./set5`."""
    known, name = sources(), dataset_name(dataset)
    folder = Path(dataset_folder(dataset))
    if name in known and folder == _cache(name):
        return download(name, known[name], progress)
    if not folder.is_dir():
        raise CcsError(f"'{dataset}' is neither a folder nor one of {', '.join(known)}")
    paths = list_images(folder)
    if name in known and len(paths) != len(known[name]["sha256"]):
        raise CcsError(f"{folder} holds {len(paths)} images, but {name} has {len(known[name]['sha256'])}")
    if not paths:
        raise CcsError(f"there are no images in {folder}")
    return paths
