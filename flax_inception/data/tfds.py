"""Data sets of TensorFlow Datasets, read from `array_record` files without TensorFlow."""

import os
import re
import sys
import traceback
from contextlib import redirect_stdout
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from etils import epath

from ..errors import UserError
from .dataset import Dataset
from .digests import cache_file, digest, read_cache, write_cache
from .images import Picture
from .provenance import DIGEST
from .sources import Source

SPLITS = ("train", "val", "valid", "validation", "test", "testing")
RECORDS_A_READ = 512
OTHER_FILES = 1024
FILES_A_SHARD = 4  # one descriptor on a disk, and about three in a bucket, by ArrayRecord's account


class Records(Source):
    """One split. Its images stay encoded, so that they take the same path as files."""

    in_memory = False

    def __init__(self, builder: Any, split: str, image: str, label: str) -> None:
        import tensorflow_datasets as tfds

        # Not TFDS's own source: it holds the builder, which each worker process would set up anew.
        self.records = builder.as_data_source(split).data_source
        self.parse = partial(
            builder.info.features.deserialize_example_np,
            decoders={image: tfds.decode.SkipDecoding()},
        )
        self.title, self.image, self.label = f"{builder.name} {split}", image, label
        self.full_name, self.split = builder.info.full_name, split
        self.folder = epath.Path(builder.data_dir)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        record = self.parse(self.records[index])
        return bytes(record[self.image]), int(record[self.label])

    def name(self, index: int) -> str:
        return f"{self.title} {index}"

    @property
    def digests(self) -> np.ndarray:
        return self._digests_and_labels[:, 0]

    def strata(self) -> np.ndarray:
        return self._digests_and_labels[:, 1].astype(np.int32)

    @cached_property
    def _digests_and_labels(self) -> np.ndarray:
        """Prepared data never changes, so these are kept beside it, for all of a pod's hosts."""
        prepared = (self.folder / "dataset_info.json").stat().mtime
        places = (
            self.folder / f"flax-inception-digests-{self.split}.npz",
            cache_file(ascii((str(self.folder), self.split, prepared)).encode()),  # if read-only
        )
        for place in places:
            if len(rows := read_cache(place)) == len(self):
                return rows
        indices = np.array_split(np.arange(len(self)), len(self) // RECORDS_A_READ + 1)
        records = chain.from_iterable(self.records.__getitems__(part.tolist()) for part in indices)
        pairs = [
            (digest(bytes(each[self.image])), int(each[self.label]) % 2**64)
            for each in map(self.parse, records)
        ]
        rows = np.array(pairs, DIGEST)
        if not write_cache(places[0], rows):
            write_cache(places[1], rows)
        return rows


def read_tfds(name: str) -> Dataset:
    """`NAME[/CONFIG][:VERSION]` from `TFDS_DATA_DIR`, prepared first if it is not there."""
    # TFDS would look a `namespace:name` up in a catalogue in the cloud.
    if not re.fullmatch(r"[a-zA-Z]\w*(/[\w.-]+)?(:\d+(\.(\d+|\*)){2})?", name):
        raise UserError(f"'tfds:{name}' is not of the form tfds:NAME[/CONFIG][:VERSION].")
    import tensorflow_datasets as tfds

    # The one switch for its unasked look-ups of metadata and of prepared copies.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    folder = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
    except tfds.core.DatasetNotFoundError:
        builder = _prepare(name, folder)

    info = builder.info
    if not info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise UserError(
            f"{builder.data_dir} was prepared as {info.file_format.value}, which cannot be read "
            "in any order. Set TFDS_DATA_DIR to another folder, to prepare it as array_record."
        )
    image, label = _keys(builder)
    _allow_open_files(FILES_A_SHARD * sum(split.num_shards for split in info.splits.values()))
    splits = (Records(builder, s, image, label) for s in SPLITS if s in info.splits)
    # A competition's test split has -1 for every label.
    labelled = [split for split in splits if len(split) and split[0][1] >= 0]
    if not labelled:
        raise UserError(f"tfds:{name} has no labelled train, validation or test split.")
    train, held_out = labelled[0], labelled[1] if labelled[1:] else None
    return Dataset(tuple(info.features[label].names), train, held_out, stratified=False)


def _allow_open_files(count: int) -> None:
    """A shard stays open once read. ImageNet has over 1,024, the usual limit for a process."""
    import resource  # not on Windows, where `array_record` does not run either

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < (wanted := count + OTHER_FILES):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
        )


def _keys(builder: Any) -> tuple[str, str]:
    """The names of the image and of its label."""
    import tensorflow_datasets as tfds

    features = builder.info.features
    image, label = builder.info.supervised_keys or ("image", "label")
    if isinstance(features, tfds.features.FeaturesDict):
        kinds = [type(dict(features.items()).get(key)) for key in (image, label)]
        if kinds == [tfds.features.Image, tfds.features.ClassLabel]:
            return image, label
    raise UserError(f"tfds:{builder.name} does not hold one image and one class label an example.")


def _prepare(name: str, folder: str) -> Any:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, data_dir=folder, file_format="array_record", try_gcs=False)
        _keys(builder)  # before a download of the wrong kind of data
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        with redirect_stdout(sys.stderr):  # its notices are progress, not results
            builder.download_and_prepare(download_config=config)
    except tfds.core.DatasetNotFoundError:
        raise UserError(
            f"TFDS knows no data set '{name}', and none is prepared in {folder} (TFDS_DATA_DIR)."
        ) from None
    except UserError:
        raise
    except Exception as error:  # each builder fails in its own way, and TFDS wraps the cause
        if "No module named 'tensorflow'" in "".join(traceback.format_exception(error)):
            raise UserError(
                f"Preparing tfds:{name} needs TensorFlow, once; reading it does not. "
                "Install the extra: pip install 'flax-inception[tensorflow]'."
            ) from error
        raise UserError(f"TFDS could not prepare '{name}': {error}") from error
    return builder
