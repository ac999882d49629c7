"""Names and options."""

import flax.linen as nn
import pytest

import flax_inception as fi
from flax_inception.models import describe


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("GoogleNet", {}, "Did you mean 'googlenet'"),
        ("inceptionv3", {}, "Did you mean 'inception_v3'"),
        ("?", {}, r"no architecture '\?'. The choices are: lenet, alexnet"),
        ("vgg16", {"classes": 3}, "vgg16 has no option 'classes'. Did you mean 'num_classes'"),
        ("inception_v3", {"width": 0.5}, "inception_v3 has no option 'width'"),
        ("lenet", {"aux_heads": True}, "lenet has no auxiliary heads"),
        ("lenet", {"num_classes": 0}, "num_classes must be a whole number of at least 1, not 0"),
        ("lenet", {"num_classes": 2.5}, "num_classes must be a whole number"),
        ("lenet", {"dropout": 1}, "dropout must be at least 0 and less than 1"),
        ("googlenet", {"width": float("nan")}, "width must be a positive number"),
        ("googlenet", {"width": "0.5"}, "width must be a positive number, not '0.5'"),
        ("googlenet", {"aux_heads": "no"}, "aux_heads must be True or False"),
    ],
)
def test_a_mistake_names_its_cause(name, options, message):
    with pytest.raises(fi.UserError, match=message):
        fi.create(name, **options)


def test_a_network_without_auxiliary_heads_accepts_going_without():
    assert fi.create("vgg16", aux_heads=False) == fi.create("vgg16")


def test_a_users_module_or_subclass_has_no_name():
    class Mine(fi.GoogLeNet):
        norm = fi.BatchNorm(epsilon=1e-5)

    assert describe(Mine()) == describe(nn.Dense(3)) == (None, {})


def test_a_network_built_directly_refuses_no_classes():
    with pytest.raises(fi.UserError, match="num_classes must be at least 1"):
        fi.count(fi.GoogLeNet(num_classes=0), (32, 32, 3))
