"""A frozen backbone embeds each image once, and its head is as good as logistic regression."""

import json
import shutil
import signal
import socket
from dataclasses import replace

import chex
import flax.linen as nn
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

from flax_inception.data.augmentation import Augmentation
from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from flax_inception.inference.compile import Compiled
from flax_inception.inference.load import load
from flax_inception.training.job import train
from flax_inception.training.recipes import RECIPES
from tests.training.toys import has_logged, metrics_of, wait_until, write_pictures


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its classes are not the digits', so a fine-tune starts with a new head."""
    model = train("toy", "digits", tmp_path_factory.mktemp("base"), steps=4).model
    return replace(model, labels=tuple("abcdefghij"))


@pytest.fixture(scope="module")
def digits():
    splits = open_dataset("digits").train, open_dataset("digits").held_out
    return tuple(
        tuple(map(np.array, zip(*(s[i] for i in range(len(s))), strict=True))) for s in splits
    )


@pytest.mark.parametrize(("flip", "passes"), [(False, 1), (True, 2)])
def test_the_backbone_meets_each_view_once(base, tmp_path, monkeypatch, flip, passes):
    seen, dispatch = [], Compiled.dispatch
    monkeypatch.setattr(Compiled, "dispatch", lambda run, x: seen.extend(x) or dispatch(run, x))
    data = write_pictures(tmp_path / "data")
    (data / "dark" / "broken.png").touch()
    result = train(None, data, tmp_path / "run", weights=base, augmentation=Augmentation(flip=flip))
    pictures = [x.tobytes() for x in seen if x.std()]  # the rest is padding
    assert len(pictures) == len(set(pictures)) == 16 * passes + 4
    assert (result.top1, result.count, len(result.unreadable)) == (1, 4, 1)
    assert [row["step"] for row in result.history] == [
        s for s, _ in metrics_of(result.folder, "time")
    ]


def test_it_matches_logistic_regression_and_saves_the_model_that_it_scored(base, digits, tmp_path):
    (images, labels), (test_images, test_labels) = digits
    data = (images[:400], labels[:400]), (test_images, test_labels)
    base = replace(base, trained_on=type(base.trained_on)())
    result = train(None, data, tmp_path, weights=base)
    fitted, tested = (base.embed(x).reshape(len(x), -1) for x, _ in data)
    reference = LogisticRegression(max_iter=1000).fit(fitted, labels[:400])
    assert result.top1 >= reference.score(tested, test_labels)
    again = load(tmp_path).evaluate(data)
    assert again.confusion == result.confusion
    assert again.loss == pytest.approx(result.loss, rel=1e-4)

    # Going on from it starts at its score, under another standardisation.
    child = train(None, digits, tmp_path / "child", weights=result.model, steps=1)
    assert child.history[0]["held_out_loss"] == pytest.approx(result.loss, rel=1e-4)


def test_resuming_gives_the_same_bits_under_other_defaults(base, tmp_path, monkeypatch):
    settings = {"weights": base, "steps": 60, "checkpoint_every": 25, "averaging": 0.9}
    whole = train(None, "digits", tmp_path / "whole", **settings, devices=2)
    half = shutil.copytree(whole.folder, tmp_path / "half", ignore=shutil.ignore_patterns("60"))
    monkeypatch.setitem(RECIPES, "linear_probe", replace(RECIPES["fine_tune"], seed=5))
    with pytest.raises(UserError, match=r"averaging is 0\.9 there and None here"):
        train(None, "digits", half, **settings | {"averaging": None})
    resumed = train(None, "digits", half, **settings, devices=2)
    chex.assert_trees_all_equal(resumed.model.variables, whole.model.variables)
    assert metrics_of(half, "held_out_loss") == metrics_of(whole.folder, "held_out_loss")
    finished = train(None, "digits", half, **settings)
    assert finished.confusion == whole.confusion and finished.history == resumed.history


def test_two_hosts_stop_together_and_end_as_one_would(base, tmp_path, launch):
    base.save(weights := tmp_path / "base.safetensors")
    settings, out = {"weights": weights, "steps": 1500}, tmp_path / "pod"
    with socket.create_server(("127.0.0.1", 0)) as free:
        pod = {"coordinator": f"127.0.0.1:{free.getsockname()[1]}", "processes": 2, "out": out}
    flags = [f"--{name}={value}" for name, value in (settings | pod).items()]
    hosts = [launch(*flags, f"--process-id={i}") for i in range(2)]
    wait_until(lambda: has_logged(out, 20), *hosts)
    hosts[1].terminate()
    said = [host.communicate(timeout=300)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [128 + signal.SIGTERM] * 2, said
    assert 20 <= int(max((out / "checkpoints").iterdir()).name) < 1500
    resumed, alone = (train(None, "digits", run, **settings) for run in (out, tmp_path / "alone"))
    np.testing.assert_allclose(metrics_of(out), metrics_of(alone.folder), rtol=1e-4)
    assert resumed.confusion == alone.confusion


def test_a_finished_run_takes_more_epochs(base, tmp_path):
    settings = {"weights": base, "optimiser": optax.sgd(0.01, 0.9), "checkpoint_every": 20}
    whole = train(None, "digits", tmp_path / "whole", **settings, epochs=2)
    train(None, "digits", tmp_path / "run", **settings, steps=40)
    longer = train(None, "digits", tmp_path / "run", **settings, epochs=2)
    chex.assert_trees_all_equal(longer.model.variables, whole.model.variables)
    assert json.loads((longer.folder / "run.json").read_text())["settings"]["epochs"] == 2
    load(longer.folder / "checkpoints" / "80")
    shutil.rmtree(longer.folder / "checkpoints" / "90")
    with pytest.raises(UserError, match="epochs is 2 there and 3 here"):  # it is unfinished again
        train(None, "digits", longer.folder, **settings, epochs=3)


class Own(nn.Module):
    gain: float | None = None
    classifier = "out"

    @nn.compact
    def __call__(self, x):
        logits = nn.Dense(10, name="out")(nn.relu(nn.Dense(16)(x.reshape(len(x), -1))))
        return logits if self.gain is None else self.gain * logits


@pytest.mark.parametrize(("gain", "batch"), [(None, 32), (2.0, 16)])
def test_an_own_module_is_probed_only_if_its_head_gives_its_logits(tmp_path, gain, batch):
    first = train(Own(gain), "digits", tmp_path / "first", steps=1).model
    result = train(Own(gain), "digits", tmp_path / "run", weights=first, steps=10)
    assert json.loads((result.folder / "run.json").read_text())["settings"]["batch_size"] == batch
    assert result.model.evaluate("digits").loss == pytest.approx(result.loss, rel=1e-4)
