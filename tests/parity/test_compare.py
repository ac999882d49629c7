"""`compare` finds planted faults, and says so through its exit status."""

from dataclasses import replace

import flax.linen as linen
import numpy as np
import pytest
from PIL import Image

import flax_inception as fi
from flax_inception import cli
from flax_inception.inference import compare as comparing
from flax_inception.inference.compare import compare
from flax_inception.inference.load import from_torch
from tests.inference.own_modules import in_pytorch, own_model
from tests.inference.small_models import model_of
from tests.parity.references import CLASSES, nn, random_reference, torch

IMAGES = np.random.default_rng(0).normal(size=(2, 45, 67, 3))


@pytest.fixture(scope="module")
def googlenet():
    return from_torch(random_reference("googlenet_torchvision"))


@pytest.fixture(scope="module")
def lenet():
    return from_torch(random_reference("lenet"), preprocessing=fi.Preprocessing(32, 1.0))


def wrong_epsilon(unit):
    unit.bn.eps = 1e-5


def wrong_padding(unit):
    unit.conv.padding_mode = "replicate"


def more_padding(unit):  # PyTorch then fails to join the branches
    unit.conv.padding = (2, 2)


def no_padding(unit):  # PyTorch then fails in this very layer
    unit.conv.padding = (0, 0)


def wrong_weight(unit):
    unit.conv.weight.data[:, 0, 1, 1] *= -1


def not_a_number(unit):
    unit.bn.bias.data[0] = torch.nan


@pytest.mark.parametrize(
    "plant", [wrong_epsilon, wrong_padding, more_padding, no_padding, wrong_weight, not_a_number]
)
def test_a_planted_fault_is_found_in_its_layer(plant, googlenet):
    reference = random_reference("googlenet_torchvision")
    plant(reference.inception4b.branch2[1])
    comparison = compare(googlenet, reference, IMAGES)
    assert not comparison
    assert comparison.first_divergence.name == "inception4b.branch2.1"
    assert "first layer that diverges is inception4b.branch2.1" in str(comparison)


def test_the_errors_are_the_largest_over_all_images(lenet):
    reference = random_reference("lenet")
    reference.fc3.weight.data[2] *= 3
    images = np.random.default_rng(0).normal(size=(5, 32, 32, 1)).astype(np.float32)
    images[-1] *= 2
    with torch.no_grad():
        batch = torch.tensor(images).permute(0, 3, 1, 2)
        difference = (reference(batch) - random_reference("lenet")(batch)).abs().max().item()
    first = compare(lenet, reference, images).first_divergence
    assert (first.name, first.absolute) == ("fc3", pytest.approx(difference, rel=1e-4))
    assert compare(lenet, reference, images, tolerance=first.relative)


def test_a_wrapped_module_in_another_layout_is_matched_and_left_alone():
    reference = nn.DataParallel(random_reference("lenet/stacked")).train()
    comparison = compare(from_torch(reference), reference, precision="float64")
    assert comparison.agrees
    assert " ".join(row.name for row in comparison.layers) == "conv1 conv2 fc1 fc2 fc3 logits"
    assert reference.training and next(reference.parameters()).dtype == torch.float32


def test_the_usual_reference_is_not_copied(lenet, monkeypatch):
    monkeypatch.delattr(comparing, "evaluation_copy")
    assert compare(lenet, precision="float64")


def test_a_users_own_pair_is_compared_by_its_logits(lenet):
    class Linear(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(CLASSES, name="fc")(x.reshape(len(x), -1))

    reference = random_reference(lambda: nn.Sequential(nn.Flatten(), nn.Linear(1024, CLASSES)))
    fc = {
        "kernel": reference[1].weight.data.numpy().T.copy(),
        "bias": reference[1].bias.data.numpy().copy(),
    }
    model = replace(lenet, module=Linear(), variables={"params": {"fc": fc}})
    assert compare(model, reference)
    reference[1].bias.data += 0.01
    assert compare(model, reference).first_divergence.name == "logits"
    with pytest.raises(fi.UserError, match="no reference in PyTorch"):
        compare(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_wrong_arguments_are_named(lenet):
    reference, channels_first = random_reference("lenet"), torch.zeros(2, 1, 32, 32)
    with pytest.raises(fi.UserError, match="Model first, not a NamedLeNet"):
        compare(reference, lenet)
    with pytest.raises(fi.UserError, match="TorchScript"):
        compare(lenet, torch.jit.trace(reference, channels_first))
    with pytest.raises(fi.UserError, match="NCHW"):
        compare(lenet, reference, channels_first)


def test_every_product_is_asked_for_at_full_precision(lenet, monkeypatch):
    compiled, programs = comparing._compiled, []

    def spy(model, precision, shape):
        run = compiled(model, precision, shape)
        traced = run.func.trace(*run.args, np.zeros(shape, precision))
        programs.append(traced.lower(lowering_platforms=("tpu",)).as_text())
        return run

    monkeypatch.setattr(comparing, "_compiled", spy)
    monkeypatch.setattr("flax_inception.compiler.lowering.backend", lambda platform: None)
    assert "asked for full float32 precision" in str(compare(lenet))
    lines = programs[0].splitlines()
    products = [line for line in lines if ".dot_general" in line or ".convolution" in line]
    assert len(products) >= 5 and all("HIGHEST" in line for line in products)


def test_the_command_tells_by_its_exit_status(lenet, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            cli.main(["compare", str(tmp_path / "model.pth"), *map(str, arguments)])
        return exit.value.code, capsys.readouterr().out

    state = random_reference("lenet").state_dict()
    torch.save(state, tmp_path / "model.pth")
    for index in range(3):
        Image.effect_mandelbrot((40, 50), (-2, -1, 1, 1), 10 + index).save(
            tmp_path / f"{index}.png"
        )
    flags = ["--image-size", 32, "--mean", 0.5, "--std", 0.5]
    assert "--image-size" in run(tmp_path)[0]
    doubles = [tmp_path / "0.png", "--precision", "float64", *flags]
    for arguments in ([], [tmp_path, *flags], doubles):
        status, table = run(*arguments)
        assert status == 0 and "All 8 layers agree" in table
    assert "missing.png" in run(tmp_path / "missing.png", *flags)[0]

    state["fc2.bias"][0] = torch.nan
    torch.save(state, tmp_path / "model.pth")
    status, table = run()
    assert status == 1 and "first layer that diverges is fc2" in table


def test_training_agrees_in_outputs_statistics_and_gradients():
    module = fi.create("googlenet_bn", num_classes=7, width=0.1, aux_heads=True)
    comparison = compare(model_of(module, fi.Preprocessing(67)), train=True)
    assert comparison.agrees, str(comparison)
    convolutions = 3 + 9 * 6 + 2
    assert len(comparison.statistics) == 2 * convolutions
    assert len(comparison.gradients) == 3 * convolutions + 2 * 5
    assert {"inception5b", "aux2.fc2", "logits"} <= {row.name for row in comparison.training}
    assert "All 187 gradients agree" in str(comparison)


def wrong_momentum(network):
    network.norm.momentum = 0.01


def frozen_statistics(network):
    network.norm.__class__ = type("Frozen", (nn.BatchNorm2d,), {"train": lambda self, _: self})


def stopped_gradient(network):
    network.block.conv.register_forward_hook(lambda _, __, y: y.detach() + (y - y.detach()) / 2)


@pytest.mark.parametrize(
    ("plant", "table", "name"),
    [
        (lambda _: None, "statistics", "norm.running_var"),  # Flax's own keeps the biased one
        (wrong_momentum, "statistics", "norm.running_mean"),
        (frozen_statistics, "training", "logits"),
        (stopped_gradient, "gradients", "block.conv.bias"),
    ],
)
def test_a_fault_that_only_training_shows_is_found(plant, table, name):
    model = own_model()
    plant(network := in_pytorch(model))
    comparison = compare(model, twin=network, train=True)
    assert all(row.relative < 1e-4 for row in comparison.layers) and not comparison
    assert next(row.name for row in getattr(comparison, table) if row.relative > 1e-6) == name
    assert all(row.relative < 1e-9 for row in comparison.gradients) == (table == "statistics")
    assert not network.training and network.stem.weight.grad is None
