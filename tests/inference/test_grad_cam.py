"""Grad-CAM against Captum's, and its picture."""

from dataclasses import replace

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image

import flax_inception as fi
from tests.inference.own_modules import Residual, in_pytorch, own_model
from tests.inference.small_models import LABELS, Small, model_of, small_model

PICTURES = np.random.default_rng(0).integers(256, size=(9, 40, 44, 3), dtype=np.uint8)
CLASSES = [0, 1, 2, 3, 4, 5, 6, 0, 1]
SCRIPTS = ("猫と犬", "고양이", "قطة", "बिल्ली", "แมว", "பூனை", "$x^$")


def assert_as_captum(model, network, layer, name):
    torch, captum = pytest.importorskip("torch"), pytest.importorskip("captum.attr")
    images = torch.tensor(model.preprocess(PICTURES)).movedim(-1, 1)
    explainer = captum.LayerGradCam(network, network.get_submodule(layer))
    expected = explainer.attribute(images, CLASSES, relu_attributions=True)[:, 0].detach().numpy()
    assert expected.max() > 0
    found = fi.grad_cam(model, PICTURES, CLASSES, name)
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())


@pytest.mark.parametrize(
    ("architecture", "options", "layer", "name"),
    [
        ("lenet", {}, "relu2", None),
        ("lenet", {}, "pool1", "pool1"),
        ("googlenet_bn", {"width": 0.1}, "inception4e.branch2.0", "inception4e.branch2.0"),
    ],
)
def test_our_networks_maps_are_captums(architecture, options, layer, name):
    pytest.importorskip("torch")
    module = fi.create(architecture, num_classes=len(LABELS), **options)
    model = model_of(module, fi.Preprocessing(36))
    assert_as_captum(model, fi.to_torch(model), layer, name)


@pytest.mark.parametrize("block", [Residual, nn.remat(Residual), nn.jit(Residual)])
def test_a_users_modules_maps_are_captums(block):
    pytest.importorskip("torch")
    model = own_model(block=block)
    for layer in ("stem", "block.conv"):  # the second is called twice, and both take the last
        assert_as_captum(model, in_pytorch(model), layer, layer)


def test_on_the_last_grid_it_is_the_class_activation_map():
    model = small_model()
    likeliest = model.logits(PICTURES).argmax(1)
    bias = model.variables["params"]["fc"]["bias"][likeliest, None, None]
    expected = np.maximum(fi.activation_maps(model, PICTURES, likeliest.tolist()) - bias, 0) / 16
    for layer in (None, "feature_map"):
        np.testing.assert_allclose(fi.grad_cam(model, PICTURES, layer=layer), expected, atol=1e-6)


def test_one_logit_has_evidence_for_no_and_for_yes():
    model = replace(
        model_of(Small(1), fi.Preprocessing(16)), labels=("no", "yes"), wordnet_ids=None
    )
    no, yes = (fi.grad_cam(model, PICTURES, label) for label in model.labels)
    logits = model.logits(PICTURES)[:, 0] - model.variables["params"]["fc"]["bias"]
    np.testing.assert_allclose((yes - no).sum((1, 2)), logits, atol=1e-5)


def test_a_class_is_a_name_an_id_or_an_index():
    model = small_model()
    expected = fi.grad_cam(model, PICTURES[:2], [2, 2])
    for given in ("Sea_lion", "n00000002", "2", np.int64(2), ["sea lion", 2]):
        np.testing.assert_array_equal(fi.grad_cam(model, PICTURES[:2], given), expected)
    assert fi.grad_cam(model, []).shape == (0, 4, 4)
    for arguments, message in [
        (["lion"], "nearest labels are 'sea lion'"),
        ([-1], "from 0 to 6"),
        ([[0, 1]], "one for each of 9"),
        ([0, "fc"], "a grid, such as conv2"),
        ([0, "conv3"], "Did you mean"),
    ]:
        with pytest.raises(fi.UserError, match=message):
            fi.grad_cam(model, PICTURES, *arguments)


@pytest.mark.filterwarnings("error:Glyph")  # Matplotlib warns of a character that it cannot draw
def test_the_picture_shows_the_map_and_any_script(tmp_path):
    model = replace(small_model(), labels=SCRIPTS)
    figure = fi.explain(model, PICTURES[:1], "قطة", "conv1", path=tmp_path / "why.png", top=7)
    _, heat, bars = figure.axes
    np.testing.assert_array_equal(
        heat.images[1].get_array(), fi.grad_cam(model, PICTURES[:1], 2, "conv1")[0]
    )
    assert heat.texts[0].get_text() == "قطة"
    assert set(SCRIPTS) <= {text.get_text() for text in bars.texts}
    assert Image.open(tmp_path / "why.png").size == (810, 252)
    assert figure._repr_png_().startswith(b"\x89PNG")
