"""Taking a run folder, and the logs in it."""

import resource
import shutil
import struct
from pathlib import Path

import chex
import pytest
from tensorboardX.proto.event_pb2 import Event

from flax_inception.errors import UserError
from flax_inception.models import create, describe
from flax_inception.training.folder import claimed
from flax_inception.training.job import train
from flax_inception.training.metric_writer import MetricWriter, read_metrics
from flax_inception.weights import checkpoints, run, storage
from tests.training.toys import GREY, metrics_of

DESCRIPTION = run.Description("toy", {}, GREY, ("a", "b"), {"seed": 0})


@pytest.fixture
def folder(tmp_path):
    return storage.locate(tmp_path)


def logged(folder, steps):
    writer = MetricWriter(folder, 0)
    for step in steps:
        writer.add({"step": step, "loss": step / 4, "time": 0.0})


def losses_in_tensorboard(folder):
    [file] = (folder / "tensorboard").iterdir()
    data, events = file.read_bytes(), []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "loss"]


def test_two_jobs_cannot_share_a_folder(folder):
    with claimed(folder, DESCRIPTION), pytest.raises(UserError, match="Another process"):
        train("toy", "digits", folder)


@pytest.mark.parametrize("name", ["metrics.jsonl", "trained_on.json", "run.json"])
def test_another_programs_results_are_not_overwritten(folder, name):
    (folder / name).write_text("theirs")
    with pytest.raises(UserError, match=name), claimed(folder, DESCRIPTION):
        pass
    assert (folder / name).read_text() == "theirs"


def test_a_folder_starts_afresh_only_if_it_has_no_checkpoint_of_any_name(folder):
    other = run.Description("lenet", {}, GREY, ("a", "b"), {"seed": 1})
    run.write_description(folder, other)
    (folder / "trained_on.json").unlink()  # as a kill between the two files leaves it
    (folder / "checkpoints" / "5.orbax-checkpoint-tmp").mkdir(parents=True)
    with claimed(folder, DESCRIPTION):
        (folder / "checkpoints" / "best").mkdir()
    with pytest.raises(UserError, match="holds best, and no checkpoint"), claimed(folder, other):
        pass
    assert run.read_description(folder) == DESCRIPTION


def test_a_run_from_before_an_option_existed_resumes_with_its_default(folder):
    def described(options):
        return run.Description("inception_v3", options, GREY, ("a", "b"), {"seed": 0})

    options = describe(create("inception_v3", num_classes=2))[1]
    old = described({name: value for name, value in options.items() if name != "fid_pools"})
    run.write_description(folder, old)
    (folder / "checkpoints" / "5").mkdir(parents=True)
    with claimed(folder, described(options)):
        assert run.read_description(folder) == old
    other = described(options | {"fid_pools": True})
    with pytest.raises(UserError, match="fid_pools is False there"), claimed(folder, other):
        pass


def test_a_full_disk_gets_a_message_and_loses_nothing(folder, monkeypatch):
    settings = {"steps": 4, "devices": 1, "checkpoint_every": 2}
    finished = train("toy", "digits", folder, **settings)
    shutil.rmtree(folder / "checkpoints" / "4")
    usual, save = resource.getrlimit(resource.RLIMIT_FSIZE), checkpoints.CheckpointWriter.save

    def save_on_a_full_disk(writer, *arguments, **keywords):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, usual[1]))  # longer files now fail
        try:
            save(writer, *arguments, **keywords)
            writer.close()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r": File too large\. Its"):
        patch.setattr(checkpoints.CheckpointWriter, "save", save_on_a_full_disk)
        train("toy", "digits", folder, **settings)
    assert checkpoints.newest_step(folder) == 2
    resumed = train("toy", "digits", folder, **settings)
    chex.assert_trees_all_equal(resumed.model.variables, finished.model.variables)


def test_both_logs_forget_the_steps_that_run_again(folder):
    logged(folder, range(5))
    MetricWriter(folder, 2)
    assert losses_in_tensorboard(folder) == metrics_of(folder) == [(0, 0), (1, 0.25), (2, 0.5)]
    logged(folder, [0])
    assert losses_in_tensorboard(folder) == metrics_of(folder) == [(0, 0)]


def test_amending_replaces_the_record_of_the_same_step(folder):
    logged(folder, [1, 2])
    writer = MetricWriter(folder, 2)
    for step in (2, 3):
        writer.amend({"step": step, "loss": 7.0, "time": 0.0})
    assert losses_in_tensorboard(folder) == metrics_of(folder) == [(1, 0.25), (2, 7), (3, 7)]
    assert writer.records == read_metrics(folder)


def test_what_is_not_ours_in_the_logs_is_kept_and_does_no_harm(folder):
    logged(folder, [1, 2])
    theirs = folder / "tensorboard" / "events.out.tfevents.1700000000.host.1.0"
    theirs.write_text("theirs")
    strange = b'\xff\xfe\n[1]\n7\nnull\n{}\n{"step": "1", "time": 0}\n{"step": 1}\n'
    strange += b'{"step": 1, "time": 0, "loss": null}\n{"step": 1, "time": 0, "note": "a"}\n'
    with Path(folder, "metrics.jsonl").open("ab") as file:
        file.write(strange + b'{"step": 3, "lo')
    assert MetricWriter(folder, 2).records == read_metrics(folder)
    assert metrics_of(folder) == [(1, 0.25), (2, 0.5)]
    assert (folder / "damaged" / "metrics.jsonl").read_bytes() == strange
    assert theirs.read_text() == "theirs"
