"""The shapes in the models' comments are those of a trace at the paper's size."""

import inspect
import linecache
import re

import pytest

import flax_inception as fi
from flax_inception.layers import Auxiliary, Dropout
from flax_inception.models import ARCHITECTURES

SHAPE = re.compile(r"(?:#|pooled to) (\d+(?:x\d+)*)(?=$|,)", re.MULTILINE)


@pytest.mark.parametrize(
    "name", [name for name in ARCHITECTURES if not name.startswith("googlenet_")]
)
def test_each_stage_states_its_shape(name, monkeypatch):
    net = fi.create(name)
    layers, checked = type(net).layers, []

    def checking(self):
        for layer in (generator := layers(self)):
            frame = (generator.gi_yieldfrom or generator).gi_frame
            stated = SHAPE.findall(linecache.getline(frame.f_code.co_filename, frame.f_lineno))
            # A loop over a table has its shapes on the table's rows.
            stated = stated or SHAPE.findall(inspect.getsource(inspect.getmodule(net)))

            def check(x, train, stated=stated, layer=layer):
                assert "x".join(map(str, x.shape[1:])) in stated, layer.name
                checked.append(layer)
                return x

            yield from [layer] if isinstance(layer, Dropout | Auxiliary) else [layer, check]

    monkeypatch.setattr(type(net), "layers", checking)
    fi.count(net, (net.image_size, net.image_size, net.channels))
    assert checked
