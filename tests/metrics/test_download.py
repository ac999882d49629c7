"""The default weights' download and cache, against a server on loopback."""

import hashlib

import pytest

import flax_inception as fi
from flax_inception.weights import fid
from tests.weights.test_pretrained import server  # noqa: F401

CONTENT = b"the weights"


@pytest.fixture
def site(server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(fid, "ADDRESSES", (f"{server.url}/first.pth", f"{server.url}/second.pth"))
    monkeypatch.setattr(fid, "SHA256", hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setattr(fid.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return server


def test_the_file_downloads_once_from_the_address_that_has_it(site):
    (site.folder / "first.pth").write_text("a login page")
    (site.folder / "second.pth").write_bytes(CONTENT)
    assert fid.default_file().read_bytes() == fid.default_file().read_bytes() == CONTENT
    assert site.requests == ["/first.pth", "/second.pth"]


def test_a_failure_keeps_nothing_and_its_remedy_works(site, tmp_path):
    (site.folder / "first.pth").write_text("a login page")
    with pytest.raises(fi.UserError, match=f"SHA-256.*fetch {site.url}/first.pth") as refusal:
        fid.default_file()
    place = tmp_path / str(refusal.value).rpartition("save it as ")[2]
    assert not list(place.parent.iterdir())
    place.write_bytes(CONTENT[:-1])
    with pytest.raises(fi.UserError, match="damaged"):
        fid.default_file()
    place.write_bytes(CONTENT)
    assert fid.default_file() == place


def test_a_copy_in_pytorchs_cache_is_used(site, tmp_path):
    (cached := tmp_path / "torch/hub/checkpoints/second.pth").parent.mkdir(parents=True)
    cached.write_bytes(CONTENT)
    assert (fid.default_file(), site.requests) == (cached, [])
