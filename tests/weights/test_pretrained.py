"""The tags: their downloads, their cache, and their answers on real photos."""

import hashlib
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import chex
import huggingface_hub
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.inference.load import load
from flax_inception.weights import imagenet, pretrained
from flax_inception.weights.recognise import RELEASED

V3 = "inception_v3.tv_in1k"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder` on loopback, and lists the paths asked for in `server.requests`."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            self.server.requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "site"
    folder.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as site:
        site.folder, site.requests, site.url = folder, [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


@pytest.fixture
def torch_site(server, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(pretrained, "TORCHVISION_SITE", server.url)
    return server


def test_inception_v3_gives_timms_logits_from_the_jpeg_files(imagenet_200):
    photos = sorted(imagenet_200.glob("*/*"))
    reference = np.load(imagenet_200.with_name("imagenet-200-logits.npz"))
    model = load(V3)
    logits = model.logits(photos)
    np.testing.assert_array_equal(logits.argmax(1), reference[V3].argmax(1))
    np.testing.assert_allclose(logits, reference[V3], rtol=0, atol=1e-3)
    assert [model.wordnet_ids[i] for i in reference["labels"]] == [p.parent.name for p in photos]


def test_a_cached_tag_needs_neither_the_network_nor_pytorch(server):
    pretrained._timm_file(V3)
    script = f"import sys, flax_inception as fi; fi.load('{V3}'); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"HF_ENDPOINT": server.url}, check=True
    )
    assert server.requests == []


def test_offline_the_message_says_what_to_fetch_and_that_works(tmp_path, monkeypatch):
    file = pretrained._timm_file(V3)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(pretrained.platformdirs, "user_cache_path", tmp_path.joinpath)
    with pytest.raises(fi.UserError, match=f"fetch https://huggingface.co/timm/{V3}/") as refusal:
        load(V3)
    place = tmp_path / str(refusal.value).rpartition("save it as ")[2]
    place.parent.mkdir(parents=True)
    place.symlink_to(file)
    assert load(V3).labels[0] == "tench"


@pytest.mark.parametrize("tag", pretrained.TORCHVISION_FILES)
def test_torchvisions_files_download_once_and_open_by_path_too(tag, torch_site, monkeypatch):
    from tests.parity.references import random_reference, torch

    file = torch_site.folder / "file"
    torch.save(random_reference(tag.partition(".")[0]).state_dict(), file)
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
    file = file.rename(file.with_name(f"weights-{checksum}.pth"))
    monkeypatch.setitem(pretrained.TORCHVISION_FILES, tag, file.name)
    load(tag)
    tagged, by_path = load(tag), load(file)
    assert torch_site.requests == [f"/{file.name}"]
    assert tagged.preprocessing == by_path.preprocessing
    trunk = {name: tree for name, tree in by_path.variables["params"].items() if "aux" not in name}
    chex.assert_trees_all_equal(tagged.variables["params"], trunk)


def test_a_failed_or_corrupt_download_says_what_to_fetch_and_is_not_kept(torch_site, tmp_path):
    name = pretrained.TORCHVISION_FILES["alexnet.tv_in1k"]
    remedy = f"fetch {torch_site.url}/{name} and save it as .*checkpoints/{name}"
    with pytest.raises(fi.UserError, match=f"404.*{remedy}"):
        load("alexnet.tv_in1k")
    (torch_site.folder / name).write_text("a login page")
    with pytest.raises(fi.UserError, match=f"invalid hash.*{remedy}"):
        load("alexnet.tv_in1k")
    assert not list((tmp_path / "torch").rglob("*.pth*"))


def test_a_pth_tag_without_pytorch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(fi.UserError, match=r"pip install 'flax-inception\[torch\]'"):
        load("alexnet.tv_in1k")


@pytest.mark.parametrize("tag", pretrained.TIMM_TAGS)
def test_preprocessing_is_what_timm_lists(tag):
    listed = pytest.importorskip("timm").get_pretrained_cfg(tag)
    ours = RELEASED[tag.partition(".")[0]]
    assert (ours.shape[::-1], ours.crop_fraction, ours.interpolation, ours.mean, ours.std) == (
        listed.input_size,
        listed.crop_pct,
        listed.interpolation,
        listed.mean,
        listed.std,
    )


@pytest.mark.parametrize("tag", pretrained.TORCHVISION_FILES)
def test_address_preprocessing_and_labels_are_what_torchvision_lists(tag):
    models, architecture = pytest.importorskip("torchvision").models, tag.partition(".")[0]
    listed = models.get_model_weights(architecture.removesuffix("_torchvision")).IMAGENET1K_V1
    assert listed.url == f"{pretrained.TORCHVISION_SITE}/{pretrained.TORCHVISION_FILES[tag]}"
    assert list(imagenet.default_classes(1000)[0]) == listed.meta["categories"]
    ours, theirs = RELEASED[architecture], listed.transforms()
    assert ([ours.size], [ours.short_side]) == (theirs.crop_size, theirs.resize_size)
    assert ours.interpolation == theirs.interpolation.value
    # GoogLeNet's transform_input turns torchvision's normalisation into this one.
    mean, std = (theirs.mean, theirs.std) if architecture == "alexnet" else ([0.5] * 3,) * 2
    assert (list(ours.mean), list(ours.std)) == (mean, std)


def test_released_weights_are_known_in_any_container_and_no_others(tmp_path):
    from tests.parity.references import torch

    tagged = load(V3)
    state = {k: v for k, v in fi.to_torch(tagged).state_dict().items() if "tracked" not in k}
    wrapped = {f"module.{key}": value.half() for key, value in state.items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "half.pth")
    assert load(tmp_path / "half.pth").preprocessing == tagged.preprocessing
    inside = fi.from_torch(state, transform_input=True)
    assert (inside.preprocessing.size, inside.preprocessing.mean) == (299, imagenet.MEAN)
    state["fc.bias"][7] += 1e-6
    with pytest.raises(fi.UserError, match="--mean"):
        fi.from_torch(state).preprocess([])


def test_torchvisions_weights_are_known_by_the_checksummed_file(torch_site, tmp_path, monkeypatch):
    from tests.parity.references import random_reference, torch, torchvision

    tag, file = "googlenet_torchvision.tv_in1k", tmp_path / "copy.pth"
    state = random_reference(partial(torchvision.models.GoogLeNet, init_weights=False)).state_dict()
    torch.save(state, file)
    name = f"googlenet-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setitem(pretrained.TORCHVISION_FILES, tag, name)
    trunk = {key: value for key, value in state.items() if not key.startswith("aux")}
    released = RELEASED["googlenet_torchvision"]
    assert load(file).preprocessing == released != fi.from_torch(trunk).preprocessing
    cached = pretrained.cached_torchvision_file(tag)
    cached.parent.mkdir(parents=True)
    file.rename(cached)
    assert fi.from_torch(trunk).preprocessing == released
    torch.save(trunk, cached)  # the same tensors, in a file that fails the checksum
    assert fi.from_torch(trunk).preprocessing != released
    assert torch_site.requests == []
