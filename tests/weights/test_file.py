"""Our own files, in both layouts. None of this needs PyTorch."""

import json
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import flax_inception as fi
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.inference.load import load
from flax_inception.weights.file import read_file, write_file, write_state_dict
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
    write(path, stored)
    again = read_file(path)
    chex.assert_trees_all_equal(again.variables, stored.variables, strict=True)
    assert replace(again, variables={}) == replace(stored, variables={})


def test_the_format_is_the_documented_one(path):
    write_file(path, random_model())
    with safe_open(path, "numpy") as file:
        assert file.get_tensor("params/fc1/kernel").shape == (5, 5, 16, 120)
        assert file.metadata()["format"] == "flax"
        assert json.loads(file.metadata()["flax_inception"]) == {
            "version": 1,
            "architecture": "lenet",
            "options": {"num_classes": 3},
            "preprocessing": {
                "size": 32,
                "crop_fraction": 0.9,
                "interpolation": "bicubic",
                "mean": [0.25],
                "std": [0.75],
                "bgr": False,
            },
            "labels": list(LABELS),
            "wordnet_ids": ["n1", "n2", "n3"],
            "batches_tracked": {},
            "trained_on": None,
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


def test_an_auxiliary_head_that_the_twin_lacks_is_left_out_of_the_export(path):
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
        ('{"version": 2, "new": 1}', "version 2.*Upgrade"),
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
