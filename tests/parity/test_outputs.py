"""Every layer's output equals PyTorch's, on both paths and in both widths of float."""

from contextlib import nullcontext

import numpy as np
import pytest

import flax_inception as fi
from flax_inception.inference.compare import compare
from flax_inception.inference.load import from_torch
from tests.parity.references import random_reference

# An input's height and width, and the blocks that must be among the layers compared. The sizes are
# odd and unequal wherever the reference allows, and bring odd and even grids to the strided layers.
CASES = {
    "lenet": ((33, 35), "conv1 conv2 fc1 fc2 fc3"),
    "alexnet": ((67, 99), "features.0 features.10 avgpool classifier.1 classifier.4"),
    "vgg16": ((33, 67), "features.0 features.28 avgpool classifier.0 classifier.3"),
    "googlenet": ((45, 67), "norm1 norm2 maxpool4"),
    "googlenet_torchvision": ((45, 67), "maxpool1 maxpool2 maxpool3 maxpool4"),
    "inception_v2": ((63, 95), "conv1_7x7_s2 pool2_3x3_s2"),
    "inception_v3": ((77, 109), "Conv2d_1a_3x3 maxpool2"),
    "inception_v4": ((77, 109), "features.0"),
    "inception_resnet_v2": ((77, 109), "conv2d_1a conv2d_7b"),
}


def named(prefix, **stages):
    return [f"{prefix}{stage[-1]}{block}" for stage, blocks in stages.items() for block in blocks]


BLOCKS = {
    "googlenet": named("inception", s3="ab", s4="abcde", s5="ab"),
    "googlenet_torchvision": named("inception", s3="ab", s4="abcde", s5="ab"),
    "inception_v2": named("inception_", s3="abc", s4="abcde", s5="ab"),
    "inception_v3": named("Mixed_", s5="bcd", s6="abcde", s7="abc"),
    "inception_v4": [f"features.{place}" for place in range(3, 22)],
    "inception_resnet_v2": [
        *("mixed_5b", "mixed_6a", "mixed_7a", "block8"),
        *(f"repeat.{place}" for place in range(10)),
        *(f"repeat_1.{place}" for place in range(20)),
        *(f"repeat_2.{place}" for place in range(9)),
    ],
}


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    reference = random_reference(request.param)
    return request.param, from_torch(reference), reference


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
@pytest.mark.parametrize("path", [fi.plain, nullcontext], ids=["plain", "accelerated"])
def test_every_layer_equals_pytorch(pair, path, dtype, tolerance):
    name, model, reference = pair
    size, layers = CASES[name]
    images = np.random.default_rng(0).normal(size=(2, *size, model.preprocessing.shape[-1]))
    with path():
        comparison = compare(model, reference, images, precision=dtype)
    errors = {row.name: row.relative for row in comparison.layers}
    assert errors.keys() >= {*layers.split(), *BLOCKS.get(name, []), "logits"}
    assert max(errors.values()) < tolerance, str(comparison)
