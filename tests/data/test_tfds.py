"""On data that TFDS itself prepares, from a builder defined here."""

import gzip
import io
import resource
import socket
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath

from flax_inception.data.batches import eval_batches
from flax_inception.data.datasets import open_dataset
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.errors import UserError
from tests.data.pictures import photo


class SmoothPhotos(tfds.core.GeneratorBasedBuilder):
    """An example's label is its photo's seed. As in a competition, the test has no labels."""

    VERSION = tfds.core.Version("1.0.0")
    splits = (("train", 10), ("test", 3), ("validation", 4))

    def _info(self):
        label = tfds.features.ClassLabel(names=list("abcdefghij"))
        features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, _):
        return {name: self._generate_examples(name, count) for name, count in self.splits}

    def _generate_examples(self, name, count):
        for seed in range(count):
            photo(seed=seed).save(file := io.BytesIO(), "PNG")
            file.seek(0)
            yield seed, {"image": file, "label": -1 if name == "test" else seed % 10}


class CompetitionPhotos(SmoothPhotos):
    splits = SmoothPhotos.splits[:2]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Stop and record every look-up of a host or a bucket. TFDS would swallow an error."""
    asked = []

    def refuse(*arguments, **options):
        asked.append(arguments)
        raise OSError("no network in this test")

    backend = epath.gpath._GPath._backend.fget
    local = property(lambda path: refuse(path) if "://" in str(path) else backend(path))
    monkeypatch.setattr(epath.gpath._GPath, "_backend", local)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    yield
    assert not asked


def test_it_is_prepared_once_and_read_without_tensorflow(monkeypatch):
    first = open_dataset("tfds:smooth_photos")
    monkeypatch.delattr(SmoothPhotos, "_info")  # from here on, only the files can answer
    data = open_dataset("tfds:smooth_photos:1.0.0")
    assert data.fingerprint == first.fingerprint and data.classes == tuple("abcdefghij")
    assert (len(data.train), len(data.held_out)) == (10, 4)
    preprocessing = Preprocessing(16)
    (batch,) = eval_batches(data.train, preprocessing, 10)
    assert sorted(batch.labels) == list(range(10))
    expected = [preprocessing.crop(photo(seed=label)) for label in batch.labels]
    np.testing.assert_array_equal(batch.images, expected)
    assert "tensorflow" not in sys.modules


def test_more_shards_than_the_process_may_open_files_are_read(monkeypatch):
    monkeypatch.setattr(SmoothPhotos, "splits", (("train", 300),))
    monkeypatch.setattr(
        tfds.download, "DownloadConfig", partial(tfds.download.DownloadConfig, num_shards=300)
    )
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, usual[1]))
    try:
        records = open_dataset("tfds:smooth_photos").whole
        assert sum(records[i][1] for i in range(300)) == 30 * sum(range(10))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_an_unlabelled_test_split_is_not_scored():
    data = open_dataset("tfds:competition_photos")
    assert (len(data.train), len(data.held_out), len(data.whole)) == (8, 2, 10)


@pytest.mark.parametrize(
    ("name", "message"),
    [("no_such_photos", "knows no data set"), ("kaggle:photos", "not of the form"), ("", "form")],
)
def test_a_wrong_name_is_refused_offline(name, message):
    with pytest.raises(UserError, match=message):
        open_dataset(f"tfds:{name}")


@pytest.mark.skipif(find_spec("tensorflow"), reason="TensorFlow is installed")
def test_a_builder_that_needs_tensorflow_names_the_extra(monkeypatch, tmp_path):
    # As in the stock builders: TFDS unpacks downloads with TensorFlow, and wraps the failure.
    (archive := tmp_path / "photos.gz").write_bytes(gzip.compress(b"photos"))
    monkeypatch.setattr(SmoothPhotos, "_split_generators", lambda _, files: files.extract(archive))
    with pytest.raises(UserError, match=r"flax-inception\[tensorflow\]"):
        open_dataset("tfds:smooth_photos")
