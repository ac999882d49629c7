"""Runs in a bucket, through the real TensorStore, Orbax and gcsfs, and a stand-in server."""

import json
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import chex
import numpy as np
import pytest
import tensorflow_datasets as tfds

from flax_inception.data.augmentation import Augmentation
from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from flax_inception.inference.load import load
from flax_inception.training import lock, metric_writer
from flax_inception.training.folder import resume_point
from flax_inception.training.job import train
from flax_inception.training.recipes import Recipe
from flax_inception.weights import checkpoints, storage
from tests.data.test_tfds import SmoothPhotos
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


def prepared(bucket, tmp_path, monkeypatch, shards):
    """TFDS data on the disk, and the address of its copy in the bucket."""
    monkeypatch.setattr(SmoothPhotos, "splits", (("train", shards), ("validation", shards + 4)))
    config = partial(tfds.download.DownloadConfig, num_shards=shards)
    monkeypatch.setattr(tfds.download, "DownloadConfig", config)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    open_dataset("tfds:smooth_photos")
    return bucket.upload(tmp_path / "tfds", "tfds")


def test_a_fresh_run_reads_its_data_from_the_bucket_too(bucket, launch, tmp_path, monkeypatch):
    """gcsfs reads TFDS's metadata, and ArrayRecord's own client the shards, also in a worker."""
    in_bucket = prepared(bucket, tmp_path, monkeypatch, shards=4)
    settings = SHORT | {"model": "toy", "data": "tfds:smooth_photos", "image_size": 8}
    local = train(out=tmp_path / "run", **settings)

    monkeypatch.setenv("TFDS_DATA_DIR", in_bucket)
    monkeypatch.setenv("FLAX_INCEPTION_WORKERS", "1")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    process = launch(*flags, f"--out=gs://{NAME}/run")
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    chex.assert_trees_all_equal(load(f"gs://{NAME}/run").variables, local.model.variables)
    assert steps_in(bucket, "run") == [1, 2, 3, 4, 5, 6]
    assert "train.npz" in bucket.contents("tfds/smooth_photos/1.0.0/flax-inception-digests-")


def test_a_read_only_buckets_shards_may_outnumber_the_open_files(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", prepared(bucket, tmp_path, monkeypatch, shards=60))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bucket.allows = lambda method, _: method == "GET"
    script = """
import resource
from flax_inception.data import tfds
tfds.OTHER_FILES = 40
resource.setrlimit(resource.RLIMIT_NOFILE, (40, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
data = tfds.read_tfds("smooth_photos")
print(data.train.strata().sum(), sum(data.held_out[index][1] for index in range(60)) > 0)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], timeout=120)
    assert printed == b"270 True\n"


@pytest.mark.parametrize("refused", ["POST", "DELETE"])
def test_a_missing_permission_stops_a_run_before_it_trains(bucket, refused):
    bucket.allows = lambda method, _: method != refused
    with pytest.raises(UserError, match=r"roles/storage\.objectAdmin") as refusal:
        train("toy", "digits", f"gs://{NAME}/run", **SHORT)
    assert "disk" not in str(refusal.value) and not bucket.objects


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
        log = metric_writer.MetricWriter(folder, 0)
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
    log = metric_writer.MetricWriter(folder, step=0)
    for step in (1, 2, 3):
        log.add({"step": step, "loss": 0.5, "time": 0.0})
    assert metric_writer.read_metrics(folder) == []
    log.sync()
    assert [record["step"] for record in metric_writer.read_metrics(folder)] == [1, 2, 3]


def test_the_uploads_add_up_to_a_multiple_of_the_log(folder, monkeypatch):
    sizes = []
    monkeypatch.setattr(metric_writer, "SECONDS_BETWEEN_UPLOADS", -1)
    monkeypatch.setattr(metric_writer, "write_whole", lambda _, content: sizes.append(len(content)))
    log = metric_writer.MetricWriter(folder, step=0)
    for step in range(1, 1001):
        log.add({"step": step, "loss": 0.5, "time": 0.0})
    log.sync()
    whole = sum(sizes[-2:])
    assert sum(sizes) < 13 * whole and sum(sizes[-4:-2]) > 0.9 * whole
