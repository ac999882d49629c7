"""Our own files, in both layouts. None of this needs PyTorch."""

import json
from dataclasses import replace
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import flax_inception as fi
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.data.provenance import Provenance
from flax_inception.inference.load import load
from flax_inception.weights import file as files
from flax_inception.weights.file import read_file, write_file, write_state_dict
from flax_inception.weights.labels import ClassNumbers
from flax_inception.weights.stored import StoredModel

GREY = Preprocessing(32, 0.9, "bicubic", (0.25,), (0.75,))
LABELS = ("café", "<b>", 'a "b"\n')


def random_model(architecture="lenet", preprocessing=GREY, **options):
    options["num_classes"] = len(LABELS)
    images = jnp.zeros((1, *preprocessing.shape))
    shapes = jax.eval_shape(fi.create(architecture, **options).init, jax.random.key(0), images)
    random = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: random.random(leaf.shape, np.float32), shapes)
    return StoredModel(architecture, options, variables, preprocessing, LABELS, ("n1", "n2", "n3"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("write", [write_file, write_state_dict])
def test_a_model_comes_back_whole(write, path):
    stored = random_model("googlenet_bn", width=0.125, small_images=True, aux_heads=True)
    stored = replace(stored, batches_tracked={"conv1.bn.num_batches_tracked": 2**40})
    stored = replace(stored, trained_on=Provenance(np.array([3, 2**63], "<u8"), ("a",), ("b",)))
    write(path, stored)
    again = read_file(path)
    chex.assert_trees_all_equal(again.variables, stored.variables, strict=True)
    assert replace(again, variables={}) == replace(stored, variables={})


def test_the_format_is_the_documented_one(path):
    write_file(path, random_model())
    with safe_open(path, "numpy") as file:
        assert file.get_tensor("params/fc1/kernel").shape == (5, 5, 16, 120)
        assert file.metadata()["format"] == "flax"
        fields = json.loads(file.metadata()["flax_inception"])
        assert len(fields.pop("checksum")) == len(fields.pop("tensors_checksum")) == 64
        assert fields == {
            "version": 2,
            "architecture": "lenet",
            "options": {"num_classes": 3},
            "preprocessing": {
                "size": 32,
                "crop_fraction": 0.9,
                "interpolation": "bicubic",
                "mean": [0.25],
                "std": [0.75],
                "bgr": False,
                "white": None,
            },
            "labels": list(LABELS),
            "labels_stated": True,
            "wordnet_ids": ["n1", "n2", "n3"],
            "batches_tracked": {},
            "trained_on": {"digests": "", "fingerprints": [], "format_1": []},
        }


def test_views_scalars_and_device_arrays_of_a_users_module_are_kept(path):
    view = np.arange(6, dtype=np.float32).reshape(2, 3).T
    variables = {
        "params": {"view": view, "scalar": jnp.float32(2), "half": jnp.ones(2, "bfloat16")}
    }
    stored = StoredModel(None, {}, variables, GREY, LABELS)
    write_file(path, stored)
    chex.assert_trees_all_equal(read_file(path).variables, jax.device_get(variables), strict=True)
    with pytest.raises(fi.UserError, match="module of your own"):
        write_state_dict(path, stored)


def test_an_auxiliary_head_that_the_reference_lacks_is_left_out_of_the_export(path):
    write_state_dict(path, random_model("inception_v4", Preprocessing(75), aux_heads=True))
    assert {key.split(".")[0] for key in load_file(path)} == {"features", "last_linear"}
    assert not load(path).module.aux_heads


def test_a_file_is_told_by_its_contents_and_not_its_name(tmp_path):
    write_file(tmp_path / "model.pt", random_model())
    model = load(str(tmp_path / "model.pt"))
    assert (model.labels, model.preprocessing) == (LABELS, GREY)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ('{"version": 3, "new": 1}', "version 3.*Upgrade"),
        ('{"version": 1}', "damaged"),
        ("{", "damaged"),
        ("3", "damaged"),
    ],
)
def test_unreadable_metadata_is_named(metadata, message, path):
    save_file({"x": np.zeros(1)}, path, {"flax_inception": metadata})
    with pytest.raises(fi.UserError, match=message):
        load(path)


def test_a_file_cut_short_anywhere_is_named(path):
    write_file(path, random_model())
    whole = path.read_bytes()
    for length in [0, 5, 9, 100, *np.random.default_rng(0).integers(len(whole), size=10)]:
        path.write_bytes(whole[:length])
        with pytest.raises(fi.UserError, match=path.name):
            load(path)


def test_what_is_no_model_gets_a_message(tmp_path, path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(fi.UserError, match="not a weights file"):
        load(path)
    save_file({"encoder.weight": np.zeros((2, 2))}, path)
    with pytest.raises(fi.UserError, match=r"encoder\.weight.*not those of a known network"):
        load(path)
    with pytest.raises(fi.UserError, match="not a training run"):
        load(tmp_path)
    with pytest.raises(fi.UserError, match=r"Did you mean inception_v3\.tv_in1k"):
        load("inception_v3")


@pytest.mark.parametrize("write", [write_file, write_state_dict])
def test_a_flipped_bit_is_noticed_or_changes_nothing(write, path):
    write(path, stored := random_model())
    whole, random = path.read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for place in [*random.integers(header, size=150), *random.integers(header, len(whole), 20)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        try:
            model = load(path)
            model.preprocess([])
        except fi.UserError:
            continue
        chex.assert_trees_all_equal(model.variables, stored.variables)
        assert (model.labels, model.preprocessing) == (LABELS, GREY)


@pytest.mark.parametrize("layout", ["flax", "pt"])
def test_files_of_the_first_version_open(layout):
    """The released commit wrote both: one of a run on folders 0 to 2, and one of ported weights."""
    model = load(Path(__file__).with_name("file_format_1") / f"{layout}.safetensors")
    np.testing.assert_array_equal(model.variables["params"]["fc3"]["bias"], [0, 1, 2])
    assert (model.labels, model.preprocessing) == (("0", "1", "2"), GREY)
    assert model.trained_on.format_1 == {"flax": ("abc",), "pt": ()}[layout]
    assert isinstance(model.labels, ClassNumbers) == (layout == "pt")


def test_parts_that_disagree_are_named():
    stored = random_model()
    params = stored.variables["params"]
    changes = {
        "4 labels for a head of 3": {"labels": ("z", *LABELS)},
        "2 WordNet ids for 3": {"wordnet_ids": ("n1", "n2")},
        r"fc3/bias is \[3\], not \[4\]": {"options": {"num_classes": 4}},
        "Missing: 'params/fc2/": {"variables": {"params": params | {"fc2": {}}}},
        "Unknown: 'params/x'": {"variables": {"params": params | {"x": np.ones(1)}}},
        "takes 1 input channels": {"preprocessing": Preprocessing(32)},
    }
    for message, change in changes.items():
        with pytest.raises(fi.UserError, match=message):
            fi.Model.from_stored(replace(stored, **change))


def test_a_users_module_must_be_the_one_that_was_saved(path):
    class Linear(nn.Module):
        classes: int

        @nn.compact
        def __call__(self, x):
            return nn.Dense(self.classes)(x.mean((1, 2)))

    variables = Linear(3).init(jax.random.key(0), np.zeros((1, *GREY.shape)))
    write_file(path, StoredModel(None, {}, variables, GREY, LABELS))
    assert load(path, Linear(3)).labels == LABELS
    for module in (Linear(4), fi.create("lenet", num_classes=3), Linear, nn.Dense(3)):
        with pytest.raises(fi.UserError, match=r"do not fit|must be a Flax module"):
            load(path, module)


@pytest.mark.parametrize("write", [write_file, write_state_dict])
def test_only_our_own_files_are_replaced(write, path):
    save_file({"theirs": np.ones(3)}, path, {"format": "pt"})
    for foreign in (path.read_bytes(), b"\xff\xd8\xff a photo", b"PK a checkpoint"):
        path.write_bytes(foreign)
        with pytest.raises(fi.UserError, match=path.name):
            write(path, random_model())
        assert path.read_bytes() == foreign
    path.unlink()
    write(path, random_model())
    path.write_bytes(path.read_bytes()[:1000])
    write(path, random_model())
    assert load(path).labels == LABELS


def test_a_header_that_could_not_be_read_back_is_not_written(path, monkeypatch):
    monkeypatch.setattr(files, "MAX_METADATA", 5000)
    stored = replace(random_model(), trained_on=Provenance(np.arange(1000, dtype="<u8")))
    with pytest.raises(fi.UserError, match="1,000 training images"):
        write_file(path, stored)
    assert not path.exists()


def test_a_model_keeps_nothing_that_its_maker_can_change():
    stored, labels = random_model(), list(LABELS)
    model = fi.Model(fi.create("lenet", num_classes=3), stored.variables, GREY, labels)
    labels.reverse()
    stored.variables["params"].pop("fc3")["bias"][:] = 0
    assert model.labels == LABELS
    chex.assert_trees_all_equal(model.variables, random_model().variables)
