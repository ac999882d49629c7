"""The run folder's format. `run_format_1` stays as it was written, and must always open."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from flax_inception import models
from flax_inception.data.augmentation import Augmentation
from flax_inception.errors import UserError
from flax_inception.inference.load import load
from flax_inception.training.job import train
from flax_inception.training.recipes import Recipe
from flax_inception.weights import run
from tests.training.toys import Toy, metrics_of

FIXTURE = Path(__file__).parent / "run_format_1"
RECIPE = Recipe(
    model="toy", augmentation=Augmentation(), steps=40, learning_rate=0.02, averaging=0.9
)


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.setitem(models.ARCHITECTURES, "toy", Toy)
    return shutil.copytree(FIXTURE, tmp_path / "a run [é]")


def test_a_format_1_run_scores_what_it_scored_when_it_was_written(old_run):
    for step, top1 in metrics_of(old_run, "held_out_top1"):
        assert load(old_run / "checkpoints" / str(step)).evaluate("digits").top1 == top1
    assert step == 40 and load(old_run).evaluate("digits").top1 == top1 > 0.9


def test_a_format_1_run_resumes(old_run):
    shutil.rmtree(old_run / "checkpoints" / "40")
    train(out=old_run, recipe=RECIPE, devices=2)
    np.testing.assert_allclose(metrics_of(old_run), metrics_of(FIXTURE), rtol=1e-2)


def test_the_newest_three_and_the_best_are_kept_across_restarts(tmp_path):
    tree = {"weight": np.ones(2)}
    for scores in ({1: 0.5, 2: 0.9, 3: None}, {4: 0.7, 5: None, 6: 0.8, 7: None}):
        writer = run.CheckpointWriter(run.locate(tmp_path))
        for step, top1 in scores.items():
            writer.save(step, tree, tree, top1)
        writer.close()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == list("2567")


@pytest.mark.parametrize("lost", ["_CHECKPOINT_METADATA", "metrics/metrics", "model", "state"])
def test_a_kill_while_an_old_checkpoint_is_being_removed_does_no_harm(old_run, lost):
    half_removed = shutil.copytree(old_run / "checkpoints" / "20", old_run / "checkpoints" / "10")
    (half_removed / lost).rename(old_run / "gone")
    writer, tree = run.CheckpointWriter(run.locate(old_run)), {"weight": np.ones(2)}
    writer.save(50, tree, tree, None)
    writer.close()
    assert run.newest_step(run.locate(old_run)) == 50 and not half_removed.exists()


def test_a_later_format_is_refused(old_run):
    file = old_run / "run.json"
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        load(old_run)


def test_damage_is_named(old_run):
    for file in (old_run / "checkpoints" / "40" / "model").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(
        UserError, match=r"checkpoints/40 is missing or damaged: OUT_OF_RANGE.*Remove"
    ):
        load(old_run)
    shutil.rmtree(old_run / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint yet"):
        load(old_run)
    (old_run / "run.json").write_text("{")
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        load(old_run)


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"\xff" * 20)])
def test_a_lost_or_overwritten_file_is_damage(old_run, pattern, harm):
    for file in list((old_run / "checkpoints" / "40" / "model").glob(pattern)):
        harm(file)
    with pytest.raises(UserError, match=r"missing or damaged: .*Remove") as raised:
        load(old_run)
    assert "tensorstore_spec" not in str(raised.value)


@pytest.mark.parametrize(
    ("cause", "said"),
    [
        (MemoryError(), "MemoryError"),
        (PermissionError(13, "Permission denied"), "Permission denied"),
        (ValueError("FAILED_PRECONDITION: Cannot open [os_error_code='13']"), "Permission denied"),
        (
            ValueError("UNAVAILABLE: No connection [source locations='a.cc']"),
            "UNAVAILABLE: No connection",
        ),
    ],
)
def test_a_sound_checkpoint_that_cannot_be_read_is_not_to_be_removed(old_run, cause, said):
    wrapped = Exception("Encountered an error while reading")
    wrapped.__cause__ = cause
    for error in (cause, wrapped):
        with (
            mock.patch("orbax.checkpoint.PyTreeCheckpointer.restore", side_effect=error),
            pytest.raises(UserError, match=rf"^Cannot read the checkpoint .*40: {said}\.$"),
        ):
            load(old_run)


def test_a_buckets_address_is_kept_as_it_is(monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: True)
    assert str(run.locate("gs://bucket/run") / "run.json") == "gs://bucket/run/run.json"
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"flax-inception\[gcs\]"):
        run.locate("gs://bucket/run")
