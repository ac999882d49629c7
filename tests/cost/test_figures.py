"""The papers' figures, counted on real modules, and the tables in the docs that show them."""

from pathlib import Path

import flax.linen as nn
import pytest

import flax_inception as fi
from flax_inception.layers.blocks import Stack, asymmetric, bottleneck, conv, two_threes
from flax_inception.models import ARCHITECTURES
from tests.models.test_contract import COUNTS

GRID = (28, 28, 192)


def assert_documented(page, *cells):
    """One table row of the page holds these cells, next to each other."""
    row = "".join(f"| {cell:,} " if isinstance(cell, int) else f"| {cell} " for cell in cells)
    assert row.replace("  ", " ") + "|" in (Path(__file__).parents[2] / "docs" / page).read_text(
        "utf-8"
    )


def test_the_bottleneck_is_120m_against_12_5m():
    direct, reduced = (
        fi.count(Stack(conv(32, 5)), GRID),
        fi.count(Stack(bottleneck(16, 32, 5)), GRID),
    )
    assert (direct.macs, reduced.macs) == (120_422_400, 12_443_648)
    assert (direct.flops, reduced.flops) == (240_844_800, 24_887_296)
    assert [layer.macs for layer in reduced.layers] == [28 * 28 * 192 * 16, 28 * 28 * 25 * 16 * 32]
    assert round(direct.macs / reduced.macs, 2) == 9.68


@pytest.mark.parametrize(
    ("label", "module", "params", "macs"),
    [
        ("5x5 to 32 channels", Stack(conv(32, 5)), 153_632, 120_422_400),
        ("1x1 to 16, then 5x5 to 32", Stack(bottleneck(16, 32, 5)), 15_920, 12_443_648),
        (
            "the whole block above, to 256",
            fi.InceptionBlock(64, (96, 128), (16, 32), 32),
            163_696,
            128_049_152,
        ),
        (
            "one 3x3 to 256, without bias",
            nn.Conv(256, (3, 3), use_bias=False),
            442_368,
            346_816_512,
        ),
        (
            "one 5x5 to 256, without bias",
            nn.Conv(256, (5, 5), use_bias=False),
            1_228_800,
            963_379_200,
        ),
    ],
)
def test_layers_on_the_input_of_block_3a(label, module, params, macs):
    cost = fi.count(module, GRID)
    assert (cost.params, cost.macs) == (params, macs)
    assert_documented("cost.md", label, cost.params, cost.macs, cost.flops)


@pytest.mark.parametrize(
    ("label", "branch", "sees", "factor"),
    [
        ("one 5x5", conv(64, 5), "5x5", 25),
        ("two 3x3", two_threes(64, 64), "5x5", 18),
        ("one 3x3", conv(64, 3), "3x3", 9),
        ("1x3, then 3x1", asymmetric(3, 64, 64), "3x3", 6),
        ("one 7x7", conv(64, 7), "7x7", 49),
        ("1x7, then 7x1", asymmetric(7, 64, 64), "7x7", 14),
    ],
)
def test_factorisation(label, branch, sees, factor):
    macs = fi.count(Stack(branch), (1, 1, 64)).macs
    assert macs == factor * 64**2
    assert_documented("cost.md", label, sees, macs, factor)


@pytest.mark.parametrize(
    ("label", "name", "layer", "weights"),
    [
        ("VGG-16's first dense layer", "vgg16", "classifier.0", 102_760_448),
        ("GoogLeNet's only dense layer", "googlenet", "fc", 1024 * 1000),
    ],
)
def test_global_average_pooling_spares_the_dense_layers(label, name, layer, weights):
    cost = fi.count(fi.create(name), (224, 224, 3))
    (dense,) = (row for row in cost.layers if row.name == layer)
    assert dense.params - dense.shape[0] == dense.macs == weights
    assert_documented("cost.md", label, weights, f"{weights / cost.params:.1%}")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_table_of_models_shows_the_counts_that_the_contract_holds(name):
    net, (params, with_aux, macs) = fi.create(name), COUNTS[name]
    sizes = net.image_size, net.smallest_input
    assert_documented("models.md", f"`{name}`", *sizes, params, with_aux or "", macs)
