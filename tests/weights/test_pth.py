"""Checkpoints as people and their libraries save them."""

import argparse
import collections
import fractions
from pathlib import Path

import chex
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.weights.pth import read_pth
from tests.parity.references import NamedLeNet, nn, random_reference, torch


def lenet(seed=0, channels=3, classes=5):
    return random_reference(lambda: NamedLeNet(channels, classes), seed)


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def assert_holds(model, module):
    chex.assert_trees_all_equal(model.variables, fi.from_torch(module.state_dict()).variables)


class AttributeDict(dict):
    """As Lightning's."""


class Node:
    """As OmegaConf's, which hold their content and their parent."""

    def __init__(self, **state):
        vars(self).update(state)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_data_is_read_as_it_was_saved(zipped, protocol, tmp_path):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    tensors = [grid[1, :, 1::2].T, grid.bfloat16(), grid > 3, grid[:0], torch.tensor(7)]
    tensors.append(nn.Parameter(grid.double()))
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["é", "bc"]), np.float32(0.5)]
    config = Node()
    config._content = {"size": Node(_val=64, _parent=config)}
    settings = [argparse.Namespace(size=64), AttributeDict(size=64), config]
    settings.append(collections.defaultdict(list, size=64))
    others = [Path("a"), fractions.Fraction(1, 3), {1}, torch.device("cpu"), np.ones(0), print]
    others += [grid.to_sparse(), grid.to(torch.uint16), np.random.RandomState(0).get_state()]
    saved = [tensors, arrays, settings, others if zipped else others[:-2]]
    torch.save(
        saved, tmp_path / "f", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    read = read_pth(tmp_path / "f")
    for actual, expected in zip([*read[0], *read[1]], [*tensors, *arrays], strict=True):
        assert (actual.shape, actual.tolist()) == (tuple(expected.shape), expected.tolist())
    assert read[2] == [{"size": 64}] * 4


def test_a_zips_own_checksums_are_used_where_it_has_them(tmp_path):
    path, ones = tmp_path / "f", torch.ones(100)
    torch.save(ones, path)
    path.write_bytes(path.read_bytes().replace(ones.numpy().tobytes(), bytes(400)))
    with pytest.raises(fi.UserError, match="damaged"):
        read_pth(path)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(ones, path)
    assert read_pth(path).sum() == 100


def test_averaged_weights_are_taken_as_their_libraries_take_them():
    live, mean = lenet(0), lenet(1)
    swa = torch.optim.swa_utils.AveragedModel(lenet(2))
    assert_holds(fi.from_torch({"model": live.state_dict(), "model_ema": swa.state_dict()}), live)
    swa.update_parameters(mean)
    for checkpoint in (
        {"state_dict": live.state_dict(), "state_dict_ema": mean.state_dict()},
        {"model": live.state_dict(), "model_ema": swa.state_dict()},
        {"state_dict": mean.state_dict(), "state_dict_ema": None},
        {"state_dict": under("net.", live) | under("ema.module.", mean)},
    ):
        assert_holds(fi.from_torch(checkpoint), mean)
    with pytest.raises(fi.UserError, match="several networks"):
        fi.from_torch(under("student.", live) | under("teacher.", mean))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_losses_and_metrics_are_passed_over_and_layers_are_not(prefix):
    state = under(prefix, net := lenet())
    beside = dict.fromkeys(["criterion.weight", "class_weights", "val_acc.tp"], torch.ones(5))
    assert_holds(fi.from_torch(state | beside | {"epoch": 3, "note": "best"}), net)
    for key in ("head.weight", "norm.running_mean", "temperature"):
        with pytest.raises(fi.UserError, match=key):
            fi.from_torch(state | {key: torch.ones(5)})


def test_a_head_with_dropout_is_one_linear_layer_and_a_deeper_one_is_named():
    net = lenet()
    net.fc3 = nn.Sequential(nn.Dropout(0.3), nn.Identity(), net.fc3)
    model = fi.from_torch(net)
    assert_holds(model, lenet())
    assert model.module.dropout == 0.3 and fi.compare(model, net).agrees
    net.fc3.append(nn.Linear(5, 5))
    with pytest.raises(fi.UserError, match=r"fc3\.2\.weight.*fc3\.3\.weight"):
        fi.from_torch(net)


def test_wrapped_auxiliary_heads_and_counters_that_overflowed():
    net = fi.from_torch(random_reference("googlenet_torchvision").state_dict())
    state = {
        key.replace("fc2.", "fc2.1."): value.half() * (np.inf if "tracked" in key else 1)
        for key, value in fi.to_torch(net).state_dict().items()
    }
    model = fi.from_torch(state)
    assert model.module.aux_heads and model.batches_tracked == {}


def test_four_channels():
    net = lenet(channels=4)
    model = fi.from_torch(net, preprocessing={"size": 32, "mean": 0.4, "std": 0.2})
    assert model.preprocessing.mean == (0.4,) * 4 and fi.compare(model, net).agrees
    with pytest.raises(fi.UserError, match="4 input channels"):
        fi.from_torch(net, preprocessing=fi.Preprocessing(32))


def test_one_logit_has_two_labels():
    net = fi.create("googlenet_bn", num_classes=1, width=0.125, small_images=True)
    from flax_inception.models.pytorch.googlenet import TorchGoogLeNet

    module = random_reference(lambda: TorchGoogLeNet(net))
    model = fi.from_torch(module, labels=["cat"], preprocessing=fi.Preprocessing(8))
    assert model.labels == ("not cat", "cat") and fi.to_torch(model).fc.out_features == 1
    pictures = np.full((2, 8, 8, 3), 200, np.uint8)
    logit = module(torch.full((1, 3, 8, 8), 200 / 127.5 - 1)).item()
    maps = fi.activation_maps(model, pictures, [0, 1])
    np.testing.assert_allclose(maps.mean((1, 2)), [-logit, logit], rtol=1e-4)
