"""The run folder's format. `run_format_1` stays as it was written, and must always open."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from flax_inception import models
from flax_inception.data.augmentation import Augmentation
from flax_inception.data.provenance import Provenance
from flax_inception.errors import UserError
from flax_inception.inference.load import load
from flax_inception.training.job import train
from flax_inception.training.recipes import Recipe
from flax_inception.weights import run, storage
from tests.training.toys import GREY, Toy, metrics_of

FIXTURE = Path(__file__).parent / "run_format_1"
RECIPE = Recipe(
    model="toy", augmentation=Augmentation(), steps=40, learning_rate=0.02, averaging=0.9
)
TRAINED_ON = Provenance(np.arange(1000, dtype="<u8"), ("abc",))
DESCRIPTION = run.Description("toy", {"dropout": 0.1}, GREY, ("a", "é"), {"seed": 0}, TRAINED_ON)


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.setitem(models.ARCHITECTURES, "toy", models.Architecture(Toy))
    return shutil.copytree(FIXTURE, tmp_path / "a run [é]")


def test_a_format_1_run_scores_what_it_scored_when_it_was_written(old_run):
    for step, top1 in metrics_of(old_run, "held_out_top1"):
        assert load(old_run / "checkpoints" / str(step)).evaluate("digits").top1 == top1
    assert step == 40 and load(old_run).evaluate("digits").top1 == top1 > 0.9


def test_a_format_1_run_resumes(old_run):
    shutil.rmtree(old_run / "checkpoints" / "40")
    train(out=old_run, recipe=RECIPE, devices=2)
    np.testing.assert_allclose(metrics_of(old_run), metrics_of(FIXTURE), rtol=1e-2)
    assert (old_run / "run.json").read_bytes() == (FIXTURE / "run.json").read_bytes()
    assert (old_run / "checkpoints" / "40" / "checksums.json").exists()


@pytest.fixture
def new_run(tmp_path):
    folder = storage.locate(tmp_path)
    run.write_description(folder, DESCRIPTION)
    return folder


def edit(file, change):
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))


def test_a_description_comes_back_however_its_json_is_laid_out(new_run):
    edit(new_run / "run.json", lambda fields: None)
    assert run.read_description(new_run) == DESCRIPTION
    assert DESCRIPTION.with_variables({}).trained_on == DESCRIPTION.trained_on
    assert len((new_run / "run.json").read_bytes()) < 1000


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["labels"].reverse(),
        lambda fields: fields["preprocessing"].update(size=9),
        lambda fields: fields.update(format=1),
        lambda fields: fields.pop("checksum"),
    ],
)
def test_an_edited_description_is_refused(new_run, change):
    edit(new_run / "run.json", change)
    with pytest.raises(UserError, match=r"run\.json is damaged or was edited"):
        run.read_description(new_run)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: edit(file, dict.clear)])
def test_a_run_does_not_open_without_its_training_images_digests(new_run, harm):
    harm(Path(new_run, "trained_on.json"))
    with pytest.raises(UserError, match=r"trained_on\.json is missing or damaged"):
        run.read_description(new_run)


def test_format_1_knows_its_data_by_the_fingerprint(old_run):
    description = run.read_description(storage.locate(old_run))
    assert description.format == 1
    assert description.trained_on == Provenance(format_1=("d391d8ccbee0393f",))


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields.pop("labels"),
        lambda fields: fields.update(labels="0123456789"),
        lambda fields: fields.update(labels=list(range(10))),
        lambda fields: fields.update(options=[]),
        lambda fields: fields.update(settings=None),
        lambda fields: fields["settings"].pop("data"),
        lambda fields: fields["settings"].update(data=7),
        lambda fields: fields["settings"].pop("requested_batch"),
        lambda fields: fields["preprocessing"].update(colour=1),
    ],
)
def test_a_misshapen_format_1_description_is_named(old_run, change):
    edit(old_run / "run.json", change)
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        load(old_run)


def test_a_later_format_is_refused(old_run):
    edit(old_run / "run.json", lambda fields: fields.update(format=3))
    with pytest.raises(UserError, match=r"format 3.*Upgrade"):
        load(old_run)


def test_damage_is_named_with_the_checkpoint_that_opens(old_run):
    for file in (old_run / "checkpoints" / "40" / "model").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(UserError, match=r"/40 is missing or damaged: OUT_OF_RANGE.*opens is .*/20"):
        load(old_run)
    shutil.rmtree(old_run / "checkpoints" / "20")
    with pytest.raises(UserError, match="no other that opens"):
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
    with pytest.raises(UserError, match=r"missing or damaged: .*opens is") as raised:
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
            mock.patch("orbax.checkpoint.PyTreeCheckpointHandler.restore", side_effect=error),
            pytest.raises(UserError, match=rf"^Cannot read the checkpoint .*40: {said}\.$"),
        ):
            load(old_run)


def test_a_buckets_address_is_kept_as_it_is():
    assert str(storage.locate("gs://bucket/run") / "run.json") == "gs://bucket/run/run.json"
    with pytest.raises(UserError, match="starts with gs://"):
        storage.locate("s3://bucket/run")


def test_a_local_folder_is_never_taken_for_a_bucket():
    assert storage.is_local(storage.locate("/gs/group/run") / "run.json")
