"""The package's own GoogLeNet in PyTorch, the reference for what `train` makes by default."""

import chex
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.models import describe
from tests.models.variables import random_variables
from tests.parity.references import random_reference, torch


def random_model(name, size, channels, **options):
    module = fi.create(name, num_classes=3, width=0.125, **options)
    preprocessing = fi.Preprocessing(size, 1.0, mean=(0.3,) * channels, std=(0.4,) * channels)
    variables = random_variables(module, preprocessing.shape)
    return fi.Model(module, variables, preprocessing, ("a", "b", "c"))


def test_a_narrow_model_for_small_images_agrees_and_comes_back():
    model = random_model("googlenet_bn", 19, 1, small_images=True, aux_heads=True)
    comparison = fi.compare(model)
    assert comparison.agrees, str(comparison)
    assert {"maxpool1", "inception5b", "logits"} <= {row.name for row in comparison.layers}

    reference = fi.to_torch(model)
    back = fi.from_torch(reference, preprocessing=model.preprocessing)
    assert describe(back.module) == describe(model.module)
    chex.assert_trees_all_equal(back.variables, model.variables)
    with pytest.raises(fi.UserError, match="--image-size 32"):
        fi.from_torch(reference).preprocess([])


# The paper's heads have a fixed pool for 224 pixels, and an adaptive one for the rest.
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("googlenet", [(1, 3, 45, 67), (1, 3, 224, 224)]),
        ("googlenet_torchvision", [(2, 3, 45, 67)]),
    ],
)
def test_in_training_it_gives_the_outputs_of_an_independent_reference(name, shapes):
    from flax_inception.models.pytorch.googlenet import TorchGoogLeNet

    theirs = random_reference(name).train()
    ours = TorchGoogLeNet(fi.from_torch(theirs.state_dict()).module)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    ours.transform_input = getattr(theirs, "transform_input", False)
    for layer in (*ours.modules(), *theirs.modules()):
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    for shape in shapes:
        images = torch.tensor(np.random.default_rng(0).normal(size=shape))
        with torch.no_grad():
            actual, expected = ours.double()(images), list(theirs.double()(images))
        if name == "googlenet_torchvision":
            expected[1:] = expected[:0:-1]  # it returns its second head first
        torch.testing.assert_close(list(actual), expected, rtol=1e-9, atol=1e-9)
