"""A fine-tune starts where its model stood."""

from dataclasses import replace

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from flax_inception.inference.load import load
from flax_inception.training.job import train
from flax_inception.training.planning import make_plan
from flax_inception.training.recipes import Recipe
from flax_inception.training.transfer import first_variables
from flax_inception.weights.labels import ClassNumbers
from tests.training.toys import Toy, metrics_of, random_batches, started, trained, write_pictures


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return train("toy", "digits", folder, steps=24, batch_size=32, learning_rate=0.02, devices=2)


def first(model, data="digits", **options):
    plan = make_plan(None, open_dataset(data), Recipe(), model, options)
    return plan.module, first_variables(plan)


@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.parametrize("train_batch_norm", [None, True])
def test_only_what_is_asked_for_changes(finished, tmp_path, freeze, train_batch_norm):
    data, settings = write_pictures(tmp_path / "data"), {"train_batch_norm": train_batch_norm}
    result = train(None, data, tmp_path / "run", weights=finished.folder, freeze=freeze, **settings)
    assert result.model.labels == ("dark", "light") and result.top1 == 1
    assert result.model.preprocessing == finished.model.preprocessing
    before, after = finished.model.variables, load(tmp_path / "run").variables
    for collection, kept in ("params", freeze), ("batch_stats", not train_batch_norm):
        layers = [
            [each[collection][name] for name in ("conv1", "conv2")] for each in (before, after)
        ]
        assert set(jax.tree.leaves(jax.tree.map(np.array_equal, *layers))) == {kept}


@pytest.mark.parametrize("recipe", [None, "modern"])
def test_the_curve_starts_at_the_models_score_and_a_tiny_rate_keeps_it(finished, tmp_path, recipe):
    gentle = {"steps": 12, "learning_rate": 1e-9, "freeze": False}
    result = train(out=tmp_path, weights=finished.model, recipe=recipe, **gentle)
    assert metrics_of(tmp_path, "held_out_top1") == [(n, finished.top1) for n in range(0, 13, 2)]
    assert result.loss == pytest.approx(finished.loss, rel=1e-5)


class Stock(nn.Module):
    dropout: float

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm()(nn.Dense(8)(x.reshape(len(x), -1)), not train)
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dense(10)(nn.Dropout(self.dropout, deterministic=not train)(x))


@pytest.mark.parametrize("network", [Toy, Stock])
def test_kept_statistics_are_used_in_the_step_and_dropout_still_drops(network):
    ((images, labels),) = batches = random_batches(1)
    for dropout in 0.0, 0.5:
        module = network(dropout=dropout)
        parallel, state = started(module, 2, train_batch_norm=False, label_smoothing=0.0)
        logits = module.apply(state.variables, images / np.float32(127.5) - 1)
        inference = float(-jax.nn.log_softmax(logits)[np.arange(8), labels].mean())
        (loss,) = trained(parallel, state, batches)[1]
        assert (loss == pytest.approx(inference, rel=1e-5)) == (not dropout)


def test_new_auxiliary_heads_need_a_backbone_that_learns(finished, tmp_path):
    settings = {"out": tmp_path, "weights": finished.model, "options": {"aux_heads": True}}
    with pytest.raises(UserError, match="--no-freeze"):
        train(**settings)
    assert "aux" in train(**settings, freeze=False, steps=1).model.variables["params"]


def test_folders_named_by_wordnet_id_keep_the_head_too(finished):
    model = replace(finished.model, labels=tuple("abcdefghij"), wordnet_ids=finished.model.labels)
    chex.assert_trees_all_equal(first(model)[1], model.variables)


def test_the_head_follows_its_classes_into_another_order(finished):
    def first_head(labels):
        return first(replace(finished.model, labels=labels))[1]["params"]["fc"]

    rolled = jax.tree.map(lambda x: np.roll(x, 1, -1), finished.model.variables["params"]["fc"])
    chex.assert_trees_all_equal(first_head(tuple("1234567890")), rolled)
    for unrelated in tuple("abcdefghij"), tuple("0bcdefghij"):
        assert not first_head(unrelated)["kernel"].any()


def test_classes_that_evaluate_matches_by_number_keep_the_head(finished, tmp_path):
    unnamed = replace(finished.model, labels=ClassNumbers.up_to(10))
    ids = tuple(f"n{number:08}" for number in range(1, 11))
    imagenet = replace(finished.model, labels=tuple("abcdefghij"), wordnet_ids=ids)
    numbered = write_pictures(tmp_path / "numbered", "0123456789", each=2)
    for model, data in (unnamed, "digits"), (unnamed, numbered), (imagenet, numbered):
        chex.assert_trees_all_equal(first(model, data)[1], model.variables)
    from_one = write_pictures(tmp_path / "from one", [str(n) for n in range(1, 11)], each=2)
    assert not first(unnamed, from_one)[1]["params"]["fc"]["kernel"].any()


def test_the_head_stays_when_classes_are_dropped_or_added(finished, tmp_path):
    kernel = finished.model.variables["params"]["fc"]["kernel"]
    expected = {"37": kernel[..., [3, 7]], "0123456789x": np.insert(kernel, 10, 0, axis=-1)}
    for classes, columns in expected.items():
        data = write_pictures(tmp_path / classes, classes, each=2)
        np.testing.assert_array_equal(
            first(finished.model, data)[1]["params"]["fc"]["kernel"], columns
        )


def test_an_auxiliary_head_is_kept_only_for_classes_in_the_same_order(finished):
    module, variables = first(finished.model, aux_heads=True)
    model = replace(finished.model, module=module, variables=jax.tree.map(np.ones_like, variables))
    for labels, kept in ("0123456789", True), ("1234567890", False):
        _, variables = first(replace(model, labels=tuple(labels)), aux_heads=True)
        leaves = jax.tree.leaves(variables["params"]["aux"])
        assert [(x == 1).all() for x in leaves if x.shape[-1] == 10] == [kept, kept]


def test_training_from_a_layer_keeps_those_before_it_and_the_backbone_is_slower(finished, tmp_path):
    def moved(**settings):
        folder, before = tmp_path / str(len(list(tmp_path.iterdir()))), finished.model.variables
        result = train(out=folder, weights=finished.model, steps=1, train_from="pool", **settings)
        change = jax.tree.map(np.subtract, result.model.variables["params"], before["params"])
        return {name: np.asarray(ravel_pytree(layer)[0]) for name, layer in change.items()}

    usual, alike = moved(learning_rate=1.0), moved(learning_rate=1.0, backbone_factor=1.0)
    assert not usual["conv1"].any() and usual["conv2"].any()
    np.testing.assert_allclose(usual["conv2"], 0.1 * alike["conv2"], atol=1e-6)
    np.testing.assert_array_equal(usual["fc"], alike["fc"])
    for settings, message in [
        ({"train_from": "conv_2"}, "Did you mean conv2"),
        ({"train_from": "conv2", "freeze": True}, "Give one"),
        ({"backbone_factor": 0.5}, "needs --weights, with --no-freeze"),
    ]:
        with pytest.raises(UserError, match=message):
            train(out=tmp_path / "refused", weights=finished.model, **settings)
    assert not (tmp_path / "refused").exists()


def test_balanced_class_weights_are_scikit_learns():
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (50, 8, 8), np.uint8), random.integers(0, 8, 50) % 3
    recipe = Recipe(class_weights="balanced", label_smoothing=0.0)
    plan = make_plan("toy", open_dataset((images, labels)), recipe, None, {})
    labels, logits = plan.dataset.train.strata(), random.normal(size=(len(plan.dataset.train), 3))
    weights = compute_sample_weight("balanced", labels)
    loss = plan.create_state(plan.initialise(0)).loss_fn(logits.astype(np.float32), labels, ())
    assert loss == pytest.approx(log_loss(labels, softmax(logits, 1), sample_weight=weights), 1e-5)
