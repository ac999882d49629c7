from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from flax_inception.data import batches
from flax_inception.data.augmentation import PAPER, Augmentation
from flax_inception.data.batches import eval_batches, train_batches
from flax_inception.data.datasets import open_dataset
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.data.sources import Pictures
from flax_inception.errors import UserError
from tests.data.pictures import fill, numbered, photo

GREY = Preprocessing(4, 1.0, mean=(0.5,), std=(0.5,))
SMALL = Augmentation(flip=True, shift=1, erase=0.5)


def take(steps, *arguments, **options):
    with closing(train_batches(*arguments, **options)) as stream:
        return list(islice(stream, steps))


def joined(some, field):
    return np.concatenate([getattr(batch, field) for batch in some])


@pytest.fixture
def photos(tmp_path):
    """Eleven files, of which number 3 is damaged."""
    paths = fill(tmp_path, [f"{number}.png" for number in range(11)])
    paths[3].write_bytes(b"")
    return Pictures(paths, range(11))


class Watched(Pictures):
    def __init__(self, count):
        super().__init__(list(numbered(count)))
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def test_each_epoch_holds_every_example_once_in_a_new_order():
    source, orders = Pictures(numbered(50), range(50)), set()
    for seed in (0, 1):
        some = take(25, source, GREY, Augmentation(), 6, seed)
        np.testing.assert_array_equal(joined(some, "images")[:, 0, 0, 0], joined(some, "labels"))
        for epoch in joined(some, "labels").reshape(3, 50):
            assert sorted(epoch) == list(range(50))
            orders.add(tuple(epoch))
    assert len(orders) == 6


def test_batches_mix_classes_that_are_listed_one_after_another():
    source = Pictures(np.zeros((20_000, 4, 4, 1), np.uint8), np.arange(20_000) // 20)
    distinct = [len(set(b.labels)) for b in take(50, source, GREY, Augmentation(), 256, 0)]
    assert np.mean(distinct) > 222  # 227 for a perfect shuffle


@pytest.mark.parametrize(("hosts", "piece"), [(2, 1), (3, 5), (1, 4)])
def test_hosts_threads_and_resuming_change_nothing(photos, hosts, piece, monkeypatch):
    arguments = (photos, Preprocessing(16), PAPER, 6, 7)
    whole = take(6, *arguments)[2:]
    monkeypatch.setattr(batches, "PIECE_PIXELS", piece * 16 * 16)
    shares = [take(4, *arguments, first_step=2, host=host, hosts=hosts) for host in range(hosts)]
    for field in ("images", "labels", "indices"):
        found = joined([share for step in zip(*shares, strict=True) for share in step], field)
        np.testing.assert_array_equal(found, joined(whole, field))


def test_seeking_reads_nothing_on_the_way_and_a_host_only_its_share():
    source = Watched(240)
    (batch,) = take(1, source, GREY, SMALL, 8, 0, first_step=3 * 10**9, host=1, hosts=2)
    read = set(source.read)
    other = take(30, Watched(240), GREY, SMALL, 8, 0, first_step=3 * 10**9, host=0, hosts=2)
    assert set(batch.indices) <= read
    if batches.cores() < 14:  # with more, prefetching reaches into the next epoch
        assert not read & set(joined(other, "indices"))


def test_arrays_at_once_equal_arrays_one_by_one():
    images = np.stack([np.asarray(photo(8, 8, seed)) for seed in range(20)])
    before = images.copy()
    fast, slow = (
        take(3, Pictures(form, range(20)), Preprocessing(8, 1.0), SMALL, 16, 0)
        for form in (images, list(images))
    )
    np.testing.assert_array_equal(joined(fast, "images"), joined(slow, "images"))
    np.testing.assert_array_equal(images, before)


def test_a_bad_file_is_named_and_a_real_example_stands_in(photos):
    preprocessing = Preprocessing(16)
    (batch,) = take(1, photos, preprocessing, Augmentation(), 11, 0)
    assert {message.split(": ")[0] for message in batch.unreadable} == {photos.name(3)}
    assert set(batch.labels) == set(range(11)) - {3} and batch.mask.all()
    for image, label in zip(batch.images, batch.labels, strict=True):
        np.testing.assert_array_equal(image, preprocessing.crop(photos[label][0]))


def test_training_on_nothing_readable_stops():
    with pytest.raises(UserError, match="Hardly any"):
        take(1, Pictures([b"", b""]), GREY, SMALL, 2, 0)
    with pytest.raises(UserError, match="no images"):
        take(1, Pictures([]), GREY, SMALL, 2, 0)


def test_every_example_is_scored_once_on_any_number_of_hosts():
    rng = np.random.default_rng(0)
    for count, share, hosts in rng.integers(1, [40, 9, 5], (30, 3)).tolist():
        source = Pictures(numbered(count), range(count))
        each = [list(eval_batches(source, GREY, share * hosts, h, hosts)) for h in range(hosts)]
        every = [batch for step in zip(*each, strict=True) for batch in step]
        assert {batch.images.shape for batch in every} == {(share, 4, 4, 1)}
        mask = joined(every, "mask")
        for values in (joined(every, "labels"), joined(every, "images")[:, 0, 0, 0]):
            assert values[mask].tolist() == list(range(count))


def test_evaluation_masks_a_bad_file(photos):
    every = list(eval_batches(photos, Preprocessing(16), 4))
    assert joined(every, "indices")[joined(every, "mask")].tolist() == [0, 1, 2, *range(4, 11)]
    assert [len(batch.unreadable) for batch in every] == [1, 0, 0]


def test_reading_stays_a_few_batches_ahead():
    source = Watched(100_000)
    with closing(eval_batches(source, GREY, 2)) as stream:
        next(stream)
        assert len(source.read) <= 2 * (2 * batches.cores() + 1)


def test_synthetic_batches_take_any_shape():
    data = open_dataset("synthetic")
    (batch,) = take(1, data.train, Preprocessing(299), PAPER, 4, 0)
    assert batch.images.shape == (4, 299, 299, 3) and len(data.classes) == 1000
    assert len({image.tobytes() for image in batch.images}) == 4
    assert batch.images.std() == pytest.approx(256 / 12**0.5, rel=0.01)
