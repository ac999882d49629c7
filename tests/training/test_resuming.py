"""A user's own optimiser, and the optimiser's state in checkpoints of both formats."""

import json
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest

from flax_inception.errors import UserError
from flax_inception.training.job import train
from flax_inception.weights import checkpoints
from tests.training.test_job import Modeless
from tests.training.toys import metrics_of, random_batches, started, trained

SHORT = {"steps": 8, "batch_size": 16, "log_every": 1, "checkpoint_every": 4, "devices": 2}
FORMAT_1 = Path(__file__).parent / "format_1"


def test_a_users_optimiser_is_used_as_it_is(float64):
    harsh = {"learning_rate": 9.0, "weight_decay": 9.0, "clip": 1e-9, "label_smoothing": 0.0}
    parallel, start = started(Modeless(), 2, **float64, **harsh, optimiser=optax.sgd(0.25))
    ((images, labels),) = batches = random_batches(1)
    x, before = np.float64(parallel.preprocessing.normalise(images)).reshape(8, -1), start.params
    odds = np.exp(x @ before["dense"]["kernel"] + before["dense"]["bias"])
    gradient = x.T @ (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels]) / 8
    after = trained(parallel, start, batches)[0].params["dense"]["kernel"]
    np.testing.assert_allclose(after, before["dense"]["kernel"] - 0.25 * gradient, atol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.MultiSteps(optax.lamb(0.01), 3),
        lambda: optax.chain(
            optax.add_noise(0.01, 0.5, key=0),
            optax.inject_hyperparams(optax.adam, "mu_dtype")(0.01, mu_dtype=jax.numpy.bfloat16),
            optax.contrib.reduce_on_plateau(accumulation_size=5),
        ),
        lambda: optax.partition(
            {"kernel": optax.adafactor(0.01), "bias": optax.sgd(0.1)},
            {"dense": {"kernel": "kernel", "bias": "bias"}},
        ),
        lambda: optax.GradientTransformation(
            lambda _: 0,  # a Python int, which becomes a float
            lambda g, size, _: (optax.tree.scale(-1 / (9 + size), g), size + optax.tree.norm(g)),
        ),
    ],
    ids=["wrapped", "key-bfloat16-infinity", "by-path", "home-made"],
)
def test_a_users_optimiser_resumes_to_the_same_bits_and_logs_no_rate(make, tmp_path):
    whole = train(Modeless(), "digits", tmp_path / "whole", **SHORT, optimiser=make())
    half = shutil.copytree(whole.folder, tmp_path / "half", ignore=shutil.ignore_patterns("8"))
    with pytest.raises(UserError, match=r"optimiser is Optax \(.* there and Optax \(TraceState"):
        train(Modeless(), "digits", half, **SHORT, optimiser=optax.sgd(0.1, momentum=0.9))
    resumed = train(Modeless(), "digits", half, **SHORT, optimiser=make())
    chex.assert_trees_all_equal(resumed.model.variables, whole.model.variables)
    assert len(metrics_of(half)) == 8 and not metrics_of(half, "learning_rate")
    assert json.loads((half / "run.json").read_text())["settings"]["learning_rate"] is None


def test_an_optimiser_that_needs_a_line_search_is_refused_at_once(tmp_path):
    with pytest.raises(UserError, match=r"cannot be used: .*value_fn"):
        train(Modeless(), "digits", tmp_path / "run", optimiser=optax.lbfgs())
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_holds_the_real_tree_and_a_state_of_other_arrays_is_refused(tmp_path):
    folder = train(Modeless(), "digits", tmp_path, **SHORT, optimiser=optax.adam(0.1)).folder
    state = checkpoints.read_checkpoint(folder, 8, "state")
    for tree in state["params"], state["opt_state"]["0"]["nu"]:
        assert jax.tree.map(np.shape, tree) == {"dense": {"kernel": (64, 10), "bias": (10,)}}
    shutil.rmtree(folder / "checkpoints" / "8")
    with pytest.raises(UserError, match=r"no opt_state.0.mu.dense.bias of bfloat16\[10\]"):
        train(Modeless(), "digits", folder, **SHORT, optimiser=optax.adam(0.1, mu_dtype="bfloat16"))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimiser": "rmsprop", "clip": 1.0},
        {"optimiser": "sgd", "accumulate": 2},
        {
            "optimiser": "adamw",
            "freeze": True,
            "weights": FORMAT_1.parents[1] / "weights/run_format_1",
        },
    ],
    ids=lambda settings: settings["optimiser"],
)
def test_a_format_1_run_goes_on_as_release_0_1_did(settings, tmp_path):
    """That release wrote each folder. Of its last checkpoint, only the model is kept."""
    released = FORMAT_1 / settings["optimiser"]
    folder = shutil.copytree(released, tmp_path / "run", ignore=shutil.ignore_patterns("8"))
    settings = SHORT | {"recipe": "digits", "learning_rate": 0.05, "averaging": 0.5} | settings
    result = train("toy", "digits", folder, **settings)
    np.testing.assert_allclose(metrics_of(folder), metrics_of(released), rtol=1e-5)
    expected = checkpoints.read_checkpoint(type(result.folder)(released), 8, "model")
    chex.assert_trees_all_close(result.model.variables["params"], expected["params"], atol=1e-5)
