"""Runs in a bucket, through the real TensorStore and a stand-in server."""

import json
import sys
import threading
from contextlib import closing
from pathlib import Path

import chex
import numpy as np
import pytest

from flax_inception.data.augmentation import Augmentation
from flax_inception.errors import UserError
from flax_inception.inference.load import load
from flax_inception.training import journal, lock
from flax_inception.training.folder import resume_point
from flax_inception.training.job import train
from flax_inception.training.recipes import Recipe
from flax_inception.weights import checkpoints, storage
from tests.training.bucket import NAME, Bucket
from tests.training.toys import metrics_of, wait_until

FORMAT_1 = Path(__file__).parents[1] / "weights" / "run_format_1"
SHORT = {"steps": 6, "batch_size": 16, "devices": 1, "log_every": 1, "checkpoint_every": 2}


@pytest.fixture(scope="session")
def server():
    """One for the whole process, since TensorStore reads its address once."""
    with Bucket() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "gcsfs", None)  # a run folder does without the `gcs` extra
    server.empty()
    yield server
    assert server.other_requests == []  # so no permission on the bucket itself is needed


@pytest.fixture
def folder(bucket):
    return storage.locate(f"gs://{NAME}/run")


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.03)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)


def save(folder, step, value):
    with closing(checkpoints.CheckpointWriter(folder)) as writer:
        writer.save(step, {"w": np.full(2, value)}, {"w": np.full(2, value)}, None)


def steps_in(bucket, prefix):
    lines = bucket.contents(prefix)["/metrics.jsonl"].splitlines()
    return [record["step"] for record in map(json.loads, lines) if "loss" in record]


def test_a_copied_run_loads_and_resumes_past_a_half_copied_checkpoint(bucket, tmp_path):
    whole, prefix = train("toy", "digits", tmp_path, **SHORT), "a [1] 100%25 #é?"
    out = bucket.upload(tmp_path, prefix)
    bucket.put(f"{prefix}/checkpoints/4/", b"")  # as some tools mark a folder
    chex.assert_trees_all_equal(load(out).variables, whole.model.variables)

    del bucket.objects[f"{prefix}/checkpoints/6/state/manifest.ocdbt"]
    half, sound = (bucket.contents(f"{prefix}/checkpoints/{step}/") for step in (6, 4))
    resumed = train("toy", "digits", out, **SHORT)
    chex.assert_trees_all_equal(resumed.model.variables, whole.model.variables)
    chex.assert_trees_all_equal(load(out).variables, whole.model.variables)
    assert bucket.contents(f"{prefix}/damaged/6/") == half
    assert bucket.contents(f"{prefix}/checkpoints/4/") == sound
    assert steps_in(bucket, prefix) == [1, 2, 3, 4, 5, 6]
    assert len(bucket.contents(f"{prefix}/tensorboard/")) == 1
    assert "/report.html" in bucket.contents(prefix) and "/.lease" not in bucket.contents(prefix)


def test_a_copied_format_1_run_resumes_and_loses_nothing(bucket):
    out = bucket.upload(FORMAT_1, "old")
    chex.assert_trees_all_equal(load(out).variables, load(FORMAT_1).variables)
    for name in bucket.contents("old/checkpoints/40/"):
        del bucket.objects[f"old/checkpoints/40/{name}"]
    before = bucket.contents("old/checkpoints/20/"), bucket.objects["old/run.json"]
    settings = {"steps": 40, "learning_rate": 0.02, "averaging": 0.9}
    train(out=out, recipe=Recipe(model="toy", augmentation=Augmentation(), **settings), devices=2)
    assert before == (bucket.contents("old/checkpoints/20/"), bucket.objects["old/run.json"])
    assert steps_in(bucket, "old") == [step for step, _ in metrics_of(FORMAT_1)]


def test_only_the_newest_three_are_left(bucket, folder):
    for step in range(1, 5):
        save(folder, step, 0)
    assert {name.split("/")[0] for name in bucket.contents("run/checkpoints/")} == set("234")


def test_a_kill_at_any_stage_of_a_replacement_leaves_the_old_or_the_new(bucket, folder):
    save(folder, 1, 10)
    states = []

    def note(method, name):
        if method != "GET" and ("_UNFINISHED" in name or "checksums" in name):
            states.append(dict(bucket.objects))
        return True

    bucket.allows = note
    save(folder, 1, 20)
    bucket.allows, found = lambda *_: True, []
    for bucket.objects in states:
        found.append(resume_point(folder, pytest.fail).model["w"][0])
        save(folder, 2, 30)
        assert resume_point(folder, pytest.fail).step == 2
        assert checkpoints.read_checkpoint(folder, 1, "state")["w"][0] == found[-1]
        assert {name.split("/")[0] for name in bucket.contents("run/checkpoints/")} == set("12")
    assert found == sorted(found) and set(found) == {10, 20}


def test_a_refused_read_is_not_damage(bucket, folder):
    save(folder, 1, 0)
    save(folder, 2, 0)
    before, bucket.allows = dict(bucket.objects), lambda _, name: "/2/state" not in name
    with pytest.raises(UserError, match=r"Cannot read the checkpoint .*/2: PERMISSION_DENIED"):
        resume_point(folder, pytest.fail)
    bucket.allows = lambda *_: False
    with pytest.raises(UserError, match=r"Cannot read gs://.*PERMISSION_DENIED"):
        load(str(folder))
    assert bucket.objects == before


def test_a_refused_listing_is_not_an_empty_folder(bucket):
    out = bucket.upload(FORMAT_1, "old")
    before, bucket.allows = dict(bucket.objects), lambda _, name: bool(name)
    with pytest.raises(UserError, match="Cannot list"):
        train("toy", "digits", out, **SHORT)
    assert bucket.objects == before


def test_a_second_job_is_refused_before_it_writes(bucket, folder, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.03)
    with lock.locked(folder):
        with pytest.raises(UserError, match="Another process is training"):
            train("toy", "digits", str(folder), **SHORT)
        assert list(bucket.objects) == ["run/.lease"]


def test_a_killed_jobs_lease_expires(bucket, folder, quick_lease):
    killed = lock.Lease(folder)
    killed.acquire()
    with lock.locked(folder):
        save(folder, 1, 0)
        killed.release()
        with pytest.raises(UserError, match="taken over"):
            killed.check()
        assert "run/.lease" in bucket.objects


def test_a_job_that_lost_its_lease_writes_nothing_more(bucket, folder, quick_lease):
    with lock.locked(folder), closing(checkpoints.CheckpointWriter(folder)) as writer:
        log = journal.Journal(folder, 0)
        with bucket.mutex:
            bucket.put("run/.lease", b"another job")
            before = dict(bucket.objects)
        with pytest.raises(UserError, match="taken over"):
            wait_until(writer.check)
        with pytest.raises(UserError, match="taken over"):
            log.sync()
        with pytest.raises(UserError, match="taken over"):
            save(folder, 1, 0)
    assert bucket.objects == before


def test_the_metrics_go_up_as_whole_objects(folder):
    log = journal.Journal(folder, step=0)
    for step in (1, 2, 3):
        log.add({"step": step, "loss": 0.5, "time": 0.0})
    assert journal.read_metrics(folder) == []
    log.sync()
    assert [record["step"] for record in journal.read_metrics(folder)] == [1, 2, 3]


def test_the_uploads_add_up_to_a_multiple_of_the_log(folder, monkeypatch):
    sizes = []
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_UPLOADS", -1)
    monkeypatch.setattr(journal, "write_whole", lambda _, content: sizes.append(len(content)))
    log = journal.Journal(folder, step=0)
    for step in range(1, 1001):
        log.add({"step": step, "loss": 0.5, "time": 0.0})
    log.sync()
    whole = sum(sizes[-2:])
    assert sum(sizes) < 13 * whole and sum(sizes[-4:-2]) > 0.9 * whole
