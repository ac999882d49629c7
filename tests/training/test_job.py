"""Whole runs, called from Python."""

import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from flax_inception import cli
from flax_inception.cli.train import _evaluate_command
from flax_inception.data.augmentation import Augmentation
from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from flax_inception.inference.load import load
from flax_inception.training import dispatch, inputs, loop
from flax_inception.training.job import train
from flax_inception.training.recipes import Recipe
from flax_inception.weights import run
from tests.training.toys import metrics_of, write_pictures

SHORT = {"steps": 24, "batch_size": 32, "learning_rate": 0.02, "averaging": 0.9, "devices": 2}
OFTEN = {"log_every": 1, "evaluate_every": 12}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train("toy", "digits", tmp_path_factory.mktemp("run"), **SHORT, **OFTEN)


@pytest.fixture
def halfway(finished, tmp_path):
    """The run as a kill at its last step would leave it, and in another place."""
    folder = shutil.copytree(finished.folder, tmp_path / "moved")
    (folder / "checkpoints" / "24").rename(folder / "checkpoints" / "24.orbax-checkpoint-tmp")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "lo')
    return folder


def steps_kept(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir())


def test_a_run_loads_and_every_held_out_image_counts_once(finished):
    model, held_out = load(finished.folder), open_dataset("digits").held_out
    chex.assert_trees_all_equal(model.variables, finished.model.variables)
    images = np.stack([held_out.picture(i) for i in range(len(held_out))])[..., None]
    labels = np.array([held_out[i][1] for i in range(len(held_out))])
    logits = jax.jit(model.module.apply)(model.variables, np.float32(images / 127.5 - 1))
    logits = np.asarray(logits)  # or the shares below would be rounded to float32
    losses = -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels]
    assert finished.count == 359  # a prime: no batch and no number of devices divides it
    assert finished.top1 == np.mean(np.argmax(logits, 1) == labels) > 0.6
    assert finished.top5 == np.mean((np.argsort(logits)[:, -5:] == labels[:, None]).any(1))
    assert finished.loss == pytest.approx(float(losses.mean()), rel=1e-5)


def test_a_moved_run_resumes_to_the_same_bits_without_repeating_metrics(finished, halfway):
    resumed = train("toy", "digits", halfway, **SHORT, **OFTEN, checkpoint_every=5)
    chex.assert_trees_all_equal(resumed.model.variables, finished.model.variables)
    assert metrics_of(halfway) == metrics_of(finished.folder)
    assert [step for step, _ in metrics_of(halfway)] == list(range(1, 25))
    assert steps_kept(halfway) == [15, 20, 24]


def test_a_finished_run_is_left_as_it_is(finished, tmp_path, monkeypatch):
    shutil.copytree(finished.folder, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    again = train("toy", "digits", "run", **SHORT | {"devices": 1})
    assert again.top1 == finished.top1
    assert metrics_of("run") == metrics_of(finished.folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"steps": 20}, "steps is 24 there and 20 here"),
        ({"steps": 30, "seed": 1}, "seed is 0 there and 1 here"),
        ({"image_size": 16}, "preprocessing.size is 8 there and 16 here"),
        ({"options": {"aux_heads": True}}, "aux_heads is False there and True here"),
        ({"data": "synthetic", "recipe": "digits", "image_size": 8}, "other data"),
    ],
)
def test_other_settings_are_named_and_refused(finished, change, named):
    before = (finished.folder / "run.json").read_text(), metrics_of(finished.folder)
    with pytest.raises(UserError, match=named):
        train("toy", out=finished.folder, **SHORT | change)
    assert before == ((finished.folder / "run.json").read_text(), metrics_of(finished.folder))


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    wild = {"optimiser": "sgd", "learning_rate": 1.0, "weight_decay": 1e3, "steps": 40}
    with pytest.raises(UserError, match="diverged"):
        train("toy", "digits", tmp_path, **wild, devices=1, log_every=1, checkpoint_every=2)
    chex.assert_tree_all_finite(run.read_run(tmp_path).variables)
    assert np.isfinite(metrics_of(tmp_path)).all() and len(metrics_of(tmp_path)) < 40


def test_ctrl_c_saves_and_then_interrupts_the_caller(halfway, monkeypatch):
    def press_at_step_13(progress, step, *_):
        if step == 13:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loop.Progress, "update", press_at_step_13)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train("toy", "digits", halfway, **SHORT, **OFTEN)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    first, stopped = steps_kept(halfway)
    assert first == 12 and 14 <= stopped <= 14 + 2 * dispatch.MAX_QUEUED_STEPS


@pytest.mark.parametrize("stage", ["_save", "_evaluate"])
def test_a_signal_cuts_the_last_evaluation_short_and_resuming_makes_up_for_it(
    finished, halfway, monkeypatch, stage
):
    usual = getattr(loop.Loop, stage)

    def terminated(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return usual(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(loop.Loop, stage, terminated)
        train("toy", "digits", halfway, **SHORT, **OFTEN)
    assert steps_kept(halfway) == [12, 24] and len(metrics_of(halfway, "held_out_top1")) == 1
    train("toy", "digits", halfway, **SHORT, **OFTEN)
    chex.assert_trees_all_equal(load(halfway).variables, finished.model.variables)
    for key in "loss", "held_out_loss":
        assert metrics_of(halfway, key) == metrics_of(finished.folder, key)


class Flagged(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(8, (3, 3))(x) * 20 + 50))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1)))


class Modeless(nn.Module):
    classes: int = 10

    def setup(self):
        self.dense = nn.Dense(self.classes)

    def __call__(self, x):
        return self.dense(x.reshape(len(x), -1))


@pytest.mark.parametrize("module", [Flagged(), Modeless()])
def test_a_users_module_trains_and_scores_well_after_one_epoch(module, tmp_path):
    plain = Recipe(augmentation=Augmentation())
    result = train(module, "digits", tmp_path, recipe=plain, epochs=1, learning_rate=0.02)
    assert result.top1 > 0.7
    assert load(tmp_path, module=module).evaluate("digits").top1 == result.top1
    with pytest.raises(UserError, match="module of your own"):
        load(tmp_path)


def test_a_module_with_the_wrong_head_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"10 classes.*returns \(1, 7\)"):
        train(Modeless(7), "digits", tmp_path)


def fail(error):
    raise error


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: jax.numpy.zeros(2**58).block_until_ready(),
        lambda: fail(jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error loading program")),
        lambda: fail(ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer")),
    ],
)
def test_a_batch_beyond_the_memory_gets_a_message(tmp_path, monkeypatch, exhaust):
    monkeypatch.setattr(loop.Loop, "finish", lambda *_: exhaust())
    with pytest.raises(UserError, match=r"not enough memory for batches of 64.*--accumulate"):
        train(Modeless(), "digits", tmp_path)


def test_a_buckets_quota_is_not_taken_for_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "finish", lambda *_: fail(UserError("RESOURCE_EXHAUSTED: 429")))
    with pytest.raises(UserError, match="429"):
        train(Modeless(), "digits", tmp_path)


def test_a_run_records_its_origins_and_writes_a_trace(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "data")
    shutil.copytree(finished.folder, "base")
    options = "train --weights base --data data --out run --steps 3 --devices 1 --profile"
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(options.split())
    origin = json.loads(Path("run/run.json").read_text())["origin"]
    assert origin == {"data": str(tmp_path / "data"), "weights": str(tmp_path / "base")}
    (trace,) = Path("run/tensorboard/plugins/profile").glob("*/*.xplane.pb")
    assert b"dot" in trace.read_bytes() and not list(Path("base").rglob("*.xplane.pb"))
    assert run.read_description(finished.folder).origin == {"data": "digits", "weights": None}


def test_saves_decode_no_training_batch_again(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "train_batches", opened := mock.Mock(wraps=inputs.train_batches))
    train("toy", "digits", tmp_path, **SHORT, checkpoint_every=3)
    assert opened.call_count == 1


@pytest.mark.parametrize(
    ("processes", "backend", "start"), [(1, "tpu", "flax"), (4, "tpu", "JAX_PLATFORMS=cpu flax")]
)
def test_a_pods_suggestion_runs_on_one_worker(monkeypatch, processes, backend, start):
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert _evaluate_command("a run", "digits") == f"{start}-inception evaluate 'a run' digits"


def test_the_default_batch_fits_any_devices_and_stays_when_they_change(tmp_path):
    train(Modeless(), "digits", tmp_path, steps=2, devices=3)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["batch_size"] == 63
    assert train(Modeless(), "digits", tmp_path, steps=2).count == 359
