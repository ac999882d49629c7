"""What a run makes of its settings, short of training."""

import signal
import socket
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from flax_inception import cli, models
from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from flax_inception.training import hosts
from flax_inception.training.devices import fit_to_devices
from flax_inception.training.job import train
from flax_inception.training.planning import default_recipe, make_plan
from flax_inception.training.recipes import RECIPES, Recipe


@pytest.mark.parametrize(
    ("batch", "devices", "accumulate", "expected"),
    [(64, None, 1, (64, 1)), (7, None, 1, (7, 1)), (6, 3, 1, (6, 3)), (12, 3, 2, (12, 3))],
)
def test_a_cpu_trains_on_one_device_unless_asked(batch, devices, accumulate, expected):
    recipe = Recipe(batch_size=batch, accumulate=accumulate)
    assert fit_to_devices(recipe, devices, chosen=True) == expected


def test_groups_of_devices_are_never_silently_one():
    assert fit_to_devices(Recipe(batch_size=8, norm_group=2), None, chosen=True) == (8, 4)


def test_a_chosen_batch_that_does_not_divide_gets_the_nearest_that_do():
    with pytest.raises(UserError, match="--batch-size 8 or 12"):
        fit_to_devices(Recipe(batch_size=10), 4, chosen=True)


def test_a_recipes_batch_is_rounded_by_a_tenth_at_most(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 64)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert fit_to_devices(Recipe(batch_size=240), None, chosen=False) == (256, 4)
    for optimiser, rate in {"sgd": "0.004", "adamw": "0.002"}.items():
        with pytest.raises(UserError, match=f"--batch-size 256 --learning-rate {rate},"):
            fit_to_devices(Recipe(optimiser=optimiser), None, chosen=False)


@pytest.mark.parametrize(
    "setting",
    [
        *[{"freeze": "Mixed_7a"}, {"freeze": 1}, {"train_batch_norm": "no"}, {"epochs": "3"}],
        *[{"steps": True}, {"batch_size": 8.5}, {"learning_rate": [0.1]}, {"seed": 1.0}],
        *[{"augmentation": {"flip": True}}, {"options": "wide"}, {"options": {"widht": 1}}],
        *[{"devices": "2"}, {"log_every": 2.5}, {"recipe": {}}, {"model": nn.Dense}],
        *[{"optimiser": "adam"}, {"optimiser": optax.lamb}, {"profile": "yes"}],
        *[
            {"log_every": None},
            {"checkpoint_every": 0},
            {"class_weights": "even"},
            {"train_from": 7},
        ],
    ],
    ids=min,
)
def test_a_setting_of_the_wrong_type_is_refused(setting, tmp_path):
    with pytest.raises(UserError, match=f"^{min(setting)} must be"):
        train(out=tmp_path, **setting)


@pytest.mark.parametrize(
    ("model", "data", "shape"),
    [
        ("googlenet_bn", "digits", (8, 8, 1)),
        ("lenet", "digits", (32, 32, 1)),
        ("inception_v3", "digits", (150, 150, 1)),
        ("inception_v3", "synthetic", (299, 299, 3)),
    ],
)
def test_the_image_size_suits_the_data_and_the_network(model, data, shape):
    plan = make_plan(model, open_dataset(data), RECIPES["digits"], None, {})
    assert plan.preprocessing.shape == shape


@pytest.mark.parametrize("data", ["digits", "synthetic"])
def test_every_architecture_takes_its_default_input(data):
    dataset = open_dataset(data)
    for name in models.ARCHITECTURES:
        plan = make_plan(name, dataset, default_recipe(name, data, dataset, None), None, {})
        assert plan.module.smallest_input <= plan.preprocessing.size <= plan.module.image_size
        assert plan.module.num_classes == len(dataset.classes)


@pytest.mark.parametrize(("data", "flips"), [("digits", False), ("synthetic", True)])
def test_fine_tuning_mirrors_photos_but_not_small_images(data, flips):
    recipe = default_recipe(None, data, open_dataset(data), pretrained=mock.Mock())
    assert recipe.freeze and recipe.augmentation.flip == flips


def test_a_sweeps_numpy_values_can_be_recorded():
    recipe = Recipe(seed=np.int64(3), batch_size=np.int32(8), learning_rate=np.float32(0.5))
    recorded = make_plan("lenet", open_dataset("digits"), recipe, None, {}).describe().to_json()
    assert (recorded["settings"]["seed"], recorded["settings"]["learning_rate"]) == (3, 0.5)


@pytest.mark.parametrize("staircase", [0.1, (0.1,), (30, 0.1), (0.1, 0), ("0.1", 30)])
def test_a_wrong_staircase_is_refused_at_once(staircase):
    with pytest.raises(UserError, match=r"staircase must be .* as in \(0.1, 30\)"):
        Recipe(staircase=staircase)


def test_holding_out_leaves_the_test_split_unseen():
    digits = open_dataset("digits")
    tuning = make_plan(None, digits, Recipe(hold_out=0.25), None, {}).dataset
    assert len(tuning.train) + len(tuning.held_out) == len(digits.train)
    assert len(tuning.held_out) == pytest.approx(len(digits.train) / 4, abs=5)


def test_epochs_and_steps_override_each_other():
    assert Recipe(steps=5).override(epochs=2, batch_size=10).total_steps(101) == 21
    assert Recipe(epochs=2).override(steps=5).total_steps(101) == 5


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setattr(signal, "signal", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


def test_only_auto_lets_jax_look_for_a_cluster(initialize):
    hosts.join("127.0.0.1:1234", 2, 1)
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"
    assert initialize.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:1234"
    hosts.join("auto")
    assert "cluster_detection_method" not in initialize.call_args.kwargs


def test_a_port_that_is_taken_gets_a_message(initialize):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="in use"):
        hosts.join(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model googlenett", "Did you mean 'googlenet'"),
        ("--recipe quick", "no recipe 'quick'.*digits"),
        ("--data nowhere", "not a folder"),
        ("--weights nothing", "no file, run folder or pretrained tag"),
        ("--model inception_v3 --image-size 20", "at least 75x75"),
        ("--model lenet --width 2", "lenet has no option 'width'"),
        ("--precision int8", "precision must be one of"),
        ("--batch-size 0", "batch_size must be a whole number above 0"),
        ("--learning-rate nan", "learning_rate must be above 0"),
        ("--epochs 1 --steps 1", "not both"),
        ("--epochs 1e12", "at most 2,147,483,647 steps"),
        ("--log-every 0", "at least 1"),
        ("--devices 0", "at least 1"),
        ("--freeze", "needs pretrained --weights"),
        ("--no-train-batch-norm", "no batch statistics to keep"),
        ("--mean 0.5 --std 0.5", "describe --weights"),
        ("--processes 2", "need --coordinator"),
        ("--coordinator 127.0.0.1", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1234 --processes 2 --process-id 2", "from 0 to N - 1"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(
    arguments, message, tmp_path, monkeypatch, initialize
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        cli.main(["train", *arguments.split()])
    assert not any(tmp_path.iterdir()) and not initialize.called


def test_the_help_names_every_recipe(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    text = capsys.readouterr().out
    assert all(name in text for name in RECIPES)
