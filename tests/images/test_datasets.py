from hashlib import sha256

import pytest
from serving import serving

from ccs_cli.errors import CcsError
from ccs_cli.images import datasets


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A one-image set on a loopback server. Yields the served file and the server."""
    remote = tmp_path / "site/owner/repo/commit/folder/a.png"
    remote.parent.mkdir(parents=True)
    remote.write_bytes(b"pixels")
    source = {
        "github": "owner/repo",
        "commit": "commit",
        "sha256": {"folder/a.png": sha256(b"pixels").hexdigest()},
    }
    monkeypatch.setattr(datasets, "sources", lambda: {"tiny": source})
    with serving(tmp_path, monkeypatch) as server:
        yield remote, server


def test_a_set_is_downloaded_once(served):
    (path,) = datasets.dataset_images("Tiny")
    served[0].unlink()
    assert path.read_bytes() == b"pixels" and datasets.dataset_images("tiny") == [path]


@pytest.mark.parametrize(
    ("refusals", "expected"),
    [
        ([(429, {"Retry-After": "7"})], [7]),
        ([(429, {"Retry-After": "86400"})], [120]),
        ([(429, {}), (503, {}), (429, {})], [2, 4]),
    ],
)
def test_a_busy_server_is_waited_for(served, monkeypatch, refusals, expected):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    served[1].refusals += refusals
    assert datasets.dataset_images("tiny")[0].read_bytes() == b"pixels" and waits == expected


CUTS = {
    "short of its length": (200, {"Content-Length": "6"}, b"pix"),
    "within a chunk": (200, {"Transfer-Encoding": "chunked"}, b"6\r\npix"),
    "with no length": (200, {}, b"pix"),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_download_that_is_cut_is_tried_again(served, monkeypatch, cut):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    served[1].refusals += [CUTS[cut], (503, {}), CUTS[cut]]
    assert datasets.dataset_images("tiny")[0].read_bytes() == b"pixels"


@pytest.mark.parametrize(
    ("refusal", "tries"), [(CUTS["within a chunk"], 4), ((404, {}), 1), ((429, {}), 8)]
)
def test_tries_have_an_end(served, monkeypatch, tmp_path, refusal, tries):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    served[1].refusals += [refusal] * 50
    with pytest.raises(CcsError, match="run again"):
        datasets.dataset_images("tiny")
    assert len(served[1].refusals) == 50 - tries and not list((tmp_path / "cache/tiny").iterdir())


def test_a_wrong_download_is_refused_and_not_kept(served, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    served[0].write_bytes(b"other")
    with pytest.raises(CcsError, match="fails its checksum"):
        datasets.dataset_images("tiny")
    assert not list((tmp_path / "cache/tiny").iterdir())


def test_offline_the_error_says_where_to_put_the_files(served):
    served[1].shutdown()
    served[1].server_close()
    with pytest.raises(CcsError, match=r"cannot be downloaded.*\$CCS_DATA_DIR/tiny/"):
        datasets.dataset_images("tiny")


def test_a_local_copy_comes_first_and_must_be_whole(served, tmp_path, monkeypatch):
    monkeypatch.setenv("CCS_DATA_DIR", str(tmp_path))
    (tmp_path / "tiny").mkdir()
    with pytest.raises(CcsError, match="holds 0 images"):
        datasets.dataset_images("tiny")
    (tmp_path / "tiny/b.png").touch()
    assert datasets.dataset_images("tiny") == [tmp_path / "tiny/b.png"]


def test_a_damaged_file_in_the_cache_is_fetched_again(served):
    (path,) = datasets.dataset_images("tiny")
    path.write_bytes(b"pix")
    assert datasets.dataset_images("tiny")[0].read_bytes() == b"pixels"


def test_the_blob_hash_is_that_of_git():
    """As `echo hello | git hash-object --stdin` prints."""
    assert datasets._git_blob_sha1(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"
