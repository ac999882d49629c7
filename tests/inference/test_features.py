"""Any layer's output, a new head, an adapted stem, and a backbone inside an NNX model."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.compiler import ahead
from flax_inception.inference.compile import forward
from tests.inference.own_modules import Own, Residual, in_pytorch, own_model
from tests.inference.small_models import LABELS, model_of, small_model

PICTURES = np.random.default_rng(0).integers(256, size=(11, 20, 24, 3), dtype=np.uint8)
RGB = fi.Preprocessing(32, mean=(0.4, 0.5, 0.7), std=(0.2, 0.3, 0.4))


def googlenet(name="googlenet_bn", **options):
    return model_of(fi.create(name, num_classes=len(LABELS), width=0.1, **options), RGB)


def plain(model, pictures):
    with fi.plain():
        return jax.jit(model.module.apply)(model.variables, model.preprocess(pictures))


@pytest.fixture(scope="module")
def lenet(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "lenet.safetensors"
    model_of(fi.create("lenet", num_classes=len(LABELS)), RGB).save(path)
    return path


@pytest.mark.parametrize("block", [Residual, nn.remat(Residual), nn.jit(Residual)])
def test_features_of_a_users_module_are_pytorchs(block):
    torch = pytest.importorskip("torch")
    model = own_model(block=block)
    network, names = in_pytorch(model), ["stem", "block.conv:1", "block.conv", "block", "logits"]
    outputs = []
    for layer in (network.stem, network.block.conv, network.block, network):
        layer.register_forward_hook(lambda _, __, y: outputs.append(y.movedim(1, -1).detach()))
    network(torch.tensor(model.preprocess(PICTURES)).movedim(-1, 1))
    features = model.features(PICTURES, names)  # in two calls, of 8 and 3
    assert list(features) == names
    for found, expected in zip(features.values(), outputs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert model.features([], "block")["block"].shape == (0, 8, 8, 4)


def test_features_take_each_precision():
    model = small_model()
    exact = fi.activations(model.module, model.variables, model.preprocess(PICTURES[:2]))
    for precision, error in {"float32": 1e-5, "bfloat16": 0.1, "int8": 0.2}.items():
        options = {"precision": precision, "calibration": PICTURES}
        for name, found in model.features(PICTURES[:2], ["conv2", "conv1"], **options).items():
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, exact[name], atol=error)


def test_only_what_the_features_need_is_compiled():
    model = googlenet()
    function = partial(forward, model.module, "float32", ("conv2", "inception3a.branch2.1"))
    images = jax.ShapeDtypeStruct((1, *RGB.shape), np.float32)
    prepared = ahead.prepare(ahead.trace(function, model.variables, images), "tpu")
    assert str(prepared.jaxpr).count("conv_general_dilated") == 3 + 2  # the stem, and one branch
    params = model.variables["params"]
    needed = [params[f"conv{i}"] for i in "123"] + [
        params["inception3a"][f"branch2.{i}"] for i in "01"
    ]
    assert sum(map(np.size, prepared.arrays)) <= sum(map(np.size, jax.tree.leaves(needed)))


def test_an_unknown_layer_gets_the_near_names():
    with pytest.raises(fi.UserError, match=r"Did you mean conv2 or conv1\?.*embedding, fc, logits"):
        small_model().features(PICTURES, ["conv1", "Conv_2"])


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6, 20])
def test_the_stem_is_adapted_as_timm_does(channels, lenet):
    timm = pytest.importorskip("timm.models")
    model = fi.load(lenet, channels=channels)
    before, after = (fi.to_torch(each).state_dict() for each in (fi.load(lenet), model))
    before["conv1.weight"] = timm.adapt_input_conv(channels, before["conv1.weight"])
    chex.assert_trees_all_close(*jax.tree.map(np.asarray, (before, after)), atol=1e-7)
    assert model.labels == LABELS
    assert len(model.predict(np.zeros((2, 9, 9, channels), np.uint8))) == 2


@pytest.mark.parametrize("kind", ["bgr", "transform_input"])
def test_a_picture_given_twice_keeps_its_logits(kind, lenet, tmp_path):
    if kind == "bgr":
        model = fi.load(lenet, preprocessing=replace(RGB, bgr=True))
    else:
        model = googlenet("googlenet_torchvision", transform_input=True)
    model.save(tmp_path / "model")
    twice = plain(fi.load(tmp_path / "model", channels=6), np.tile(PICTURES[:2], 2))
    np.testing.assert_allclose(twice, plain(model, PICTURES[:2]), atol=1e-4)


def test_a_new_head_keeps_the_backbone_and_forgets_the_labels(tmp_path):
    (old := googlenet(aux_heads=True)).save(tmp_path / "model")
    new = fi.load(tmp_path / "model", num_classes=3)
    assert (new.labels, new.wordnet_ids) == (("0", "1", "2"), None)
    before, after = (dict(jax.tree.leaves_with_path(each.variables)) for each in (old, new))
    changed = {path for path in after if not np.array_equal(before[path], after[path])}
    layers = {".".join(key.key for key in path[1:-1]) for path in changed}
    assert layers == {"fc", "aux1.fc2", "aux2.fc2"}
    assert new.variables["params"]["fc"]["kernel"].std() > 0  # or the backbone gets no gradient
    new.save(tmp_path / "new")
    assert fi.load(tmp_path / "new").module.num_classes == 3


def test_labels_and_preprocessing_describe_the_new_model(lenet):
    assert fi.load(lenet, num_classes=len(LABELS)).labels == LABELS
    stated = {"mean": [0.1, 0.2, 0.3, 0.4], "std": 0.5}
    model = fi.load(lenet, num_classes=1, labels=["ill"], channels=4, preprocessing=stated)
    assert (model.labels, model.preprocessing.mean) == (("not ill", "ill"), (0.1, 0.2, 0.3, 0.4))
    for options, message in [
        ({"num_classes": 0}, "embed"),
        ({"channels": 1.0}, "whole number"),
        ({"num_classes": 3, "labels": LABELS}, "7 labels for a head of 3"),
    ]:
        with pytest.raises(fi.UserError, match=message):
            fi.load(lenet, **options)


def test_a_users_module_gets_a_head_and_a_stem(tmp_path):
    own_model().save(tmp_path / "model")
    model = fi.load(tmp_path / "model", Own(), num_classes=2, channels=1)
    assert model.logits(PICTURES[:1]).shape == (1, 2) and model.channels == 1


def test_create_passes_the_name_on():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return fi.create("lenet", name="backbone")(x)

    variables = jax.eval_shape(Outer().init, jax.random.key(0), np.zeros((1, 32, 32, 1)))
    assert list(variables["params"]) == ["backbone"]
    assert fi.create(name="lenet").name is None


@pytest.mark.parametrize("frozen", [True, False])
def test_the_manuals_backbone_learns_inside_an_nnx_model(frozen, monkeypatch):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    manual = Path("docs/models.md").read_text("utf-8")
    (recipe,) = [code for code in re.findall("```python\n(.*?)```", manual, re.S) if "nnx" in code]
    backbone = small_model()
    monkeypatch.setattr(fi, "load", lambda _: backbone)
    exec(recipe.replace("frozen=True", f"frozen={frozen}"), names := {})
    model, step = names["model"], partial(names["train_step"], names["model"], names["optimiser"])
    images, labels = backbone.preprocess(PICTURES[:5]), np.arange(5)
    features = backbone.embed(PICTURES[:5])
    np.testing.assert_allclose(model(images), model.head(features), atol=1e-5)
    losses = [step(images, labels) for _ in range(5)]
    assert losses[-1] < losses[0]
    state = nnx.to_pure_dict(nnx.state(model))
    for collection, old in backbone.variables.items():
        same = jax.tree.leaves(jax.tree.map(np.array_equal, state[collection], old))
        assert all(same) if frozen else sum(same) == 2 * (collection == "params")  # the old head


def test_train_says_that_it_takes_no_nnx_module(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    with pytest.raises(fi.UserError, match="Linen modules, and Linear is an NNX module"):
        fi.train(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "digits", tmp_path / "run")
