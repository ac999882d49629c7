"""Data as runs and models of format 1 knew it: by its paths, with no record of each image."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import UserError
from .archives import HELD_OUT, TRAIN
from .dataset import Dataset
from .datasets import open_dataset
from .listing import LITTER, SUFFIXES
from .provenance import DIGEST
from .sources import Files, Noise, Pictures, Source, Subset
from .splits import shuffled_ranks, split
from .tfds import Records

MAX_REPEATS = 100  # links between folders can list a file factorially often


def split_by_path(dataset: Dataset, known: Collection[str]) -> tuple[Dataset, str]:
    """`dataset` in the order and with the splits of format 1, and that format's fingerprint.

    A folder is listed by that format's rules if this gives one of the `known` fingerprints.
    """
    fingerprint, wanted = _fingerprint(dataset), {name.partition("-")[0] for name in known}
    if fingerprint not in wanted and isinstance(dataset.examples, Files):
        with suppress(OSError, KeyError):
            if (other := _fingerprint(relisted := _relisted(dataset))) in wanted:
                dataset, fingerprint = relisted, other

    examples, held_out = dataset.examples, dataset.test
    train = Subset(examples, np.arange(len(examples)))
    hashes = _path_hashes(examples) if isinstance(examples, Files) else None
    strata = examples.strata() * dataset.stratified
    for fraction in dataset.fractions:
        ranks = shuffled_ranks(len(train)) if hashes is None else hashes[train.rows]
        parts = split(train, fraction, ranks, strata[train.rows])
        train, held_out = (Subset(examples, train.rows[part.rows]) for part in parts)
    fingerprint += "".join(f"-{fraction:g}" for fraction in dataset.tuning)
    return replace(dataset, examples=train, test=held_out, tuning=()), fingerprint


def training_split(dataset: Dataset, fingerprint: str) -> Source | None:
    """What the run with this fingerprint learned from, if `dataset` is its data."""
    tuning = tuple(map(float, re.findall(r"-([\d.]+(?:e-\d+)?)", fingerprint)))
    as_trained, found = split_by_path(replace(dataset, tuning=tuning), [fingerprint])
    return as_trained.train if found == fingerprint else None


def relatives(dataset: Dataset) -> Iterator[Dataset]:
    """Other ways to name these files as data: each split alone, or the folder that holds both."""
    examples, test = dataset.examples, dataset.test
    if not isinstance(examples, Files):
        return
    with suppress(UserError, OSError):
        if isinstance(test, Files):
            yield from map(open_dataset, (examples.root, test.root))
        elif (root := examples.root.absolute()).name.lower() in TRAIN + HELD_OUT:
            beside = {entry.name.lower() for entry in _entries(root.parent)}
            if beside & {*TRAIN} and beside & {*HELD_OUT}:
                yield open_dataset(root.parent)


def _fingerprint(dataset: Dataset) -> str:
    sources = [source for source in (dataset.examples, dataset.test) if source is not None]
    match dataset.examples:
        case Files():
            files = [source for source in sources if isinstance(source, Files)]
            identity = b"".join(_path_hashes(each).tobytes() + _sample(each) for each in files)
        case Records() as records:
            identity = f"{records.full_name} {len(records)}".encode()
        case Noise():
            identity = b"synthetic"
        case Pictures():  # IDX files
            hashed = hashlib.sha256()
            for source in sources:
                assert isinstance(source, Pictures)
                hashed.update(np.asarray(source.pictures).tobytes())
                hashed.update(source.labels.astype(np.uint8).tobytes())
            identity = hashed.digest()
        case _:
            identity = b"digits"
    return hashlib.sha256(identity + ascii(dataset.classes).encode()).hexdigest()[:16]


def _path_hashes(files: Files) -> np.ndarray:
    start, hashes = len(str(files.root / "_")) - 1, bytearray()  # the root `.` is not spelled out
    for path in files.paths:
        name = unicodedata.normalize("NFC", path[start:].replace(os.sep, "/"))
        hashes += hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8]
    return np.frombuffer(hashes, DIGEST)


def _sample(files: Files) -> bytes:
    starts = []
    for path in map(Path, files.paths[:: -(-len(files) // 16) or 1]):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    starts.append(file.read(65_536))
    return b"".join(starts)


def _relisted(dataset: Dataset) -> Dataset:
    """Format 1 listed a file once for each link to it, and one spelling of each class."""

    def listed(files: Source) -> Files:
        assert isinstance(files, Files)
        folders = {unicodedata.normalize("NFC", e.name): e for e in _entries(files.root)}
        found = (
            (path, label)
            for label, name in enumerate(dataset.classes)
            if name in folders
            for path in _walk(Path(folders[name].path), (files.root / "_").resolve().parents)
        )
        rows = list(islice(found, MAX_REPEATS * len(files)))
        return Files(files.root, [path for path, _ in rows], [label for _, label in rows])

    test = None if dataset.test is None else listed(dataset.test)
    return replace(dataset, examples=listed(dataset.examples), test=test)


def _walk(folder: Path, above: Collection[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above and folder.is_symlink():
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry.path), (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _entries(folder: Path) -> list[os.DirEntry]:
    kept = (e for e in os.scandir(folder) if e.name[0] != "." and e.name not in LITTER)
    return sorted(kept, key=lambda entry: entry.name)
