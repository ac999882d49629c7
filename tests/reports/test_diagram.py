"""A network's graph as it is read from its trace, and drawn."""

import itertools

import flax.linen as nn
import pytest

import flax_inception as fi
from flax_inception.cost.counting import traced
from flax_inception.cost.dataflow import dataflow
from flax_inception.reports.graph_layout import lay_out
from tests.inference.own_modules import Own, Residual


def described(nodes):
    return [
        (".".join(n.path), n.operation, n.shape, [nodes.index(each) for each in n.inputs])
        for n in nodes
    ]


def test_the_graph_is_the_papers_block():
    nodes = dataflow(traced(fi.InceptionBlock(64, (96, 128), (16, 32), 32), (28, 28, 192))[1])
    assert described(nodes) == [
        ("", "input", (28, 28, 192), []),
        ("branch1", "1x1 conv", (28, 28, 64), [0]),
        ("branch2.0", "1x1 conv", (28, 28, 96), [0]),
        ("branch2.1", "3x3 conv", (28, 28, 128), [2]),
        ("branch3.0", "1x1 conv", (28, 28, 16), [0]),
        ("branch3.1", "5x5 conv", (28, 28, 32), [4]),
        ("MaxPool_0", "3x3 max pool", (28, 28, 192), [0]),
        ("branch4.1", "1x1 conv", (28, 28, 32), [6]),
        ("", "concatenate", (28, 28, 256), [1, 3, 5, 7]),
    ]
    places = lay_out(nodes).places
    assert sorted(nodes[1:3] + nodes[4:7:2], key=places.get) == nodes[1:3] + nodes[4:7:2]
    for (x, row), (other_x, other_row) in itertools.combinations(places.values(), 2):
        assert row != other_row or abs(x - other_x) >= 1


@pytest.mark.parametrize("block", [Residual, nn.remat(Residual), nn.jit(Residual)])
def test_a_users_functions_and_shared_layers_are_found(block):
    assert described(
        dataflow(traced(Own(block=block), (8, 8, 3), options={"train": False})[1])
    ) == [
        ("", "input", (8, 8, 3), []),
        ("stem", "3x3 conv", (8, 8, 4), [0]),
        ("norm", "", (8, 8, 4), [1]),
        ("block.conv", "3x3 conv", (8, 8, 4), [2]),
        ("block.conv", "3x3 conv", (8, 8, 4), [3]),
        ("block", "add", (8, 8, 4), [2, 4]),
        ("", "2x2 max pool /2", (4, 4, 4), [5]),
        ("fc", "dense", (7,), [6]),
    ]


def test_equal_blocks_are_drawn_once_unless_another_layer_reads_between_them():
    class Repeating(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name in "abc":
                x = Residual(name=name)(x)
            return x + Residual(name="$d^$")(x)

    def texts(**options):
        return [
            text.get_text() for text in fi.diagram(Repeating(), (4, 4, 2), **options).axes[0].texts
        ]

    assert texts()[:2] == ["a to c: 3 times", "$d^$"] and texts().count("add") == 3
    assert texts(block="b")[:3] == ["b", "input", "4x4x2"] and texts(block="b").count("add") == 1
    with pytest.raises(fi.UserError, match="outermost layers are a, b, c"):
        texts(block="e")


def test_a_cost_is_a_table_whose_names_stay_text():
    class Named(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1000, name="<b>")(x)

    html = fi.count(Named(), (2,))._repr_html_()
    assert "&lt;b&gt;</th><td>1000</td><td>3,000</td><td>2,000</td><td>4,000</td>" in html
