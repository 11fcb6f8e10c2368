"""Named data sets, and other files that ccs does not ship.

Each is taken from $CCS_DATA_DIR if it is there. Otherwise it is downloaded once, into a cache.
"""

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
TEST_SETS = ("set5", "set14", "set11", "bsds100", "cbsd68", "urban100")  # never for training
_BUSY = (429, 500, 502, 503, 504)  # the HTTP statuses after which asking again may help
_RETRIES_IF_BUSY = 7  # without Retry-After, the waits double from 2 s and add up to two minutes
_RETRIES_IF_CUT = 3  # for a download that breaks off or fails its checksum
_LONGEST_WAIT = 120  # seconds, whatever Retry-After asks for
_TIMEOUT = 30  # seconds of silence from the server


def sources() -> dict[str, Any]:
    """Returns the repository, commit and file checksums of each named set."""
    return dict(json.loads(files(__package__).joinpath("datasets.json").read_bytes()))


def _cache_folder(name: str) -> Path:
    import pooch

    return Path(pooch.os_cache("ccs"), name)


def _retrying_session() -> "Session":
    """Makes a session that waits for a busy server, but gives up at once on an unreachable one."""
    from requests import Session
    from requests.adapters import HTTPAdapter, Retry

    retry = Retry(
        _RETRIES_IF_BUSY,
        connect=0,
        other=0,
        status_forcelist=_BUSY,
        backoff_factor=1,
        retry_after_max=_LONGEST_WAIT,
    )
    session = Session()
    session.mount(HOST, HTTPAdapter(max_retries=retry))
    return session


def _git_blob_sha1(data: bytes) -> str:
    """Returns the hash under which git stores a file with these bytes."""
    return sha1(b"blob %d\0" % len(data) + data).hexdigest()


_DIGESTS = {"sha256": lambda data: sha256(data).hexdigest(), "git_blob_sha1": _git_blob_sha1}


class _ChecksumError(ValueError):
    """A download is not the file that was expected."""


def _fetch(
    session: "Session", is_right: Callable[[bytes], bool], url: str, temporary: str, _: object
) -> None:
    """Downloads one file for pooch, which retries after a ValueError or an error of requests."""
    try:
        response = session.get(url, timeout=_TIMEOUT, stream=True)
        response.raise_for_status()
    except OSError as error:  # the session has retried already, so pooch should not
        raise ConnectionError from error
    if not is_right(response.content):
        raise _ChecksumError
    Path(temporary).write_bytes(response.content)


def download(
    name: str, source: dict[str, Any], progress: Callable[[float], None], local: Path | None = None
) -> list[Path]:
    """Returns the paths of the files of `source`, and downloads any that the cache lacks.

    With a `local` folder, its files are used and nothing is downloaded. Every file must match its
    checksum. That is checked here, because pooch knows no git hashes.
    """
    import pooch

    (kind,) = source.keys() & _DIGESTS.keys()
    address = f"{HOST}/{source['github']}/{source['commit']}"
    urls = {PurePosixPath(remote).name: f"{address}/{remote}" for remote in source[kind]}
    checksums = dict(zip(urls, source[kind].values(), strict=True))
    folder = _cache_folder(name)
    cache = pooch.Pooch(folder, address, dict.fromkeys(urls), urls, retry_if_failed=_RETRIES_IF_CUT)
    pooch.get_logger().setLevel("WARNING")

    def is_right(file: str, data: bytes) -> bool:
        return _DIGESTS[kind](data) == checksums[file]

    paths = [(local or folder) / file for file in urls]
    with _retrying_session() as session:
        for number, path in enumerate(paths, 1):
            if path.is_file() and is_right(path.name, path.read_bytes()):
                continue
            if local:
                raise CcsError(f"{path} is missing, or is not the file at {urls[path.name]}")
            try:
                path.unlink(missing_ok=True)
                downloader = partial(_fetch, session, partial(is_right, path.name))
                cache.fetch(path.name, downloader=downloader)
            except (OSError, ValueError) as error:
                is_wrong = isinstance(error, _ChecksumError)
                cause = "fails its checksum" if is_wrong else "cannot be downloaded"
                raise CcsError(
                    f"{urls[path.name]} {cause}; run again to go on from there, or put the "
                    f"{len(urls)} files of {name} in $CCS_DATA_DIR/{name}/ or in {folder}"
                ) from error
            progress(number / len(urls))
    return sorted(paths)


def local_copy(name: str) -> Path | None:
    """Returns the folder of that name in $CCS_DATA_DIR, if there is one."""
    root = os.environ.get("CCS_DATA_DIR")
    return Path(root, name) if root and Path(root, name).is_dir() else None


def dataset_name(dataset: str) -> str:
    """Returns the standard spelling of a named set. A folder's name is returned as it is."""
    return dataset.lower() if dataset.lower() in sources() else dataset


def dataset_folder(dataset: str) -> str:
    """Returns where a named set is, or will be once downloaded. A folder is returned as it is."""
    name = dataset_name(dataset)
    return str(local_copy(name) or _cache_folder(name)) if name in sources() else dataset


def dataset_images(
    dataset: str, progress: Callable[[float], None] = lambda done: None
) -> list[Path]:
    """Lists the images of a named set or a folder. For a folder with a set's name, give ./set5."""
    known, name = sources(), dataset_name(dataset)
    folder = Path(dataset_folder(dataset))
    if name in known and folder == _cache_folder(name):
        return download(name, known[name], progress)
    if not folder.is_dir():
        raise CcsError(f"'{dataset}' is neither a folder nor one of {', '.join(known)}")
    paths = list_images(folder)
    if name in known and len(paths) != (expected := len(known[name]["sha256"])):
        raise CcsError(f"{folder} holds {len(paths)} images, but {name} has {expected}")
    if not paths:
        raise CcsError(f"there are no images in {folder}")
    return paths
