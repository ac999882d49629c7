"""Class names, as people have them."""

import json

import numpy as np
import pytest

import flax_inception as fi
from flax_inception.weights.labels import as_labels

NAMES = ("sea lion", "café", "10")
BY_INDEX = dict(reversed(list(enumerate(NAMES))))
BY_NAME = {name: index for index, name in BY_INDEX.items()}


@pytest.mark.parametrize("given", [list(NAMES), iter(NAMES), np.array(NAMES), BY_INDEX, BY_NAME])
def test_sequences_and_mappings_give_the_heads_order(given):
    assert as_labels(given) == NAMES


def test_a_class_to_idx_of_digits_is_not_read_backwards():
    assert as_labels({"0": 1, "1": 2, "2": 0}) == ("2", "0", "1")
    assert as_labels({0: 5, 1: 7}) == ("5", "7")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(NAMES),
        " \r\n".join(NAMES) + "\r\n\r\n",
        *(json.dumps(value) for value in (NAMES, BY_INDEX, BY_NAME, {"id2label": BY_INDEX})),
        json.dumps({index: ["n0", name] for index, name in BY_INDEX.items()}),
    ],
)
def test_files_as_editors_and_scripts_write_them(text, encoding, tmp_path):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    assert as_labels(str(tmp_path / "labels")) == NAMES


def test_a_folder_gives_image_folders_order(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    for name in ("2", "10", "b", "B", "train"):
        for split in ("train", "val"):
            (tmp_path / split / name).mkdir(parents=True)
            (tmp_path / split / name / "0.png").touch()
    expected = tuple(datasets.ImageFolder(tmp_path / "train").classes)
    assert as_labels(tmp_path) == as_labels(tmp_path / "train") == expected


def test_what_gives_no_order_is_refused(tmp_path):
    (tmp_path / "latin").write_bytes("café\nthé".encode("cp1252"))
    (tmp_path / "gap").write_text("cat\n\ndog")
    for message, given in {
        "go in a list": "ab",
        "not a set": {"cat", "dog"},
        "0 to 1": {"cat": 1, "dog": 2},
        "UTF-8": tmp_path / "latin",
        "empty line after 'cat'": tmp_path / "gap",
        "no class folders": tmp_path,
    }.items():
        with pytest.raises(fi.UserError, match=message):
            as_labels(given)


def test_splits_under_longer_names_are_not_taken_for_two_classes(tmp_path):
    for name in ("seg_test/seg_test/cat", "seg_train/seg_train/cat", "seg_train/seg_train/dog"):
        (tmp_path / name).mkdir(parents=True)
    assert as_labels(tmp_path) == ("cat", "dog")
