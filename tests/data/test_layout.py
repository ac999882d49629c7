import os
import unicodedata
from pathlib import Path

import pytest

from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from tests.data.pictures import fill


def contents(source, root):
    return {
        Path(source.name(i)).relative_to(root).as_posix(): source[i][1] for i in range(len(source))
    }


@pytest.mark.parametrize("val", ["val", "Test", "validation"])
def test_a_split_that_lacks_a_class_keeps_the_labels(tmp_path, val):
    fill(tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", f"{val}/c/2.jpg"])
    data = open_dataset(tmp_path)
    assert contents(data.held_out, tmp_path) == {f"{val}/c/2.jpg": 2}
    assert len(data.train) == 3 and data.whole is None


@pytest.mark.parametrize("splits", [["."], ["train", "val"]])
def test_class_folders_are_listed_once(tmp_path, monkeypatch, splits):
    fill(tmp_path, [f"{split}/{name}/1.jpg" for split in splits for name in "abc"])
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(Path(path).name) or scandir(path))
    open_dataset(tmp_path)
    assert listed.count("b") == listed.count("c") == len(splits)  # `a` also shows the layout


def test_val_is_preferred_to_test(tmp_path):
    fill(tmp_path, ["train/a/1.jpg", "test/unlabelled.jpg", "val/a/2.jpg"])
    assert contents(open_dataset(tmp_path).held_out, tmp_path) == {"val/a/2.jpg": 0}


def test_an_unknown_class_in_the_split_is_an_error(tmp_path):
    fill(tmp_path, ["train/cat/1.jpg", "val/cats/1.jpg"])
    with pytest.raises(UserError, match="lacks: cats"):
        open_dataset(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    fill(tmp_path, ["bus/1.jpg", "train/1.jpg", "train/steam/2.jpg"])
    assert open_dataset(tmp_path).classes == ("bus", "train")


@pytest.mark.parametrize(("train", "other"), [("train", "dev"), ("seg_train", "seg_test")])
def test_splits_of_other_names_do_not_become_classes(tmp_path, train, other):
    fill(tmp_path, [f"{split}/{name}/1.jpg" for split in (train, other) for name in "ab"])
    with pytest.raises(UserError, match="looks like a training split"):
        open_dataset(tmp_path)
    fill(tmp_path, [f"{train}/2.jpg"])
    assert set(open_dataset(tmp_path).classes) == {train, other}


def test_an_unlabelled_test_folder_gets_a_remedy(tmp_path):
    fill(tmp_path, ["train/a/1.jpg", "test/1.jpg"])
    with pytest.raises(UserError, match="train as the data"):
        open_dataset(tmp_path)


def test_litter_is_neither_image_nor_class(tmp_path):
    litter = ["cat/._1.JPG", "cat/.DS_Store", "cat/Thumbs.db", "cat/notes.txt", "docs/a.txt"]
    litter += ["__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg", "cat/.ipynb_checkpoints/1.jpg"]
    litter += ["lost+found/1.jpg"]
    fill(tmp_path, [*litter, "cat/1.JPG", "cat/2021/2.webp", "dog [é] <b>/3.tiff"])
    expected = {"cat/1.JPG": 0, "cat/2021/2.webp": 0, "dog [é] <b>/3.tiff": 1}
    assert contents(open_dataset(tmp_path).whole, tmp_path) == expected


def test_accents_match_however_they_are_spelled(tmp_path):
    fill(tmp_path, ["train/café/1.jpg", unicodedata.normalize("NFD", "val/café/1.jpg")])
    assert open_dataset(tmp_path).classes == ("café",)


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, ["data/cat/1.jpg", "data/owl/3.jpg", "elsewhere/2.jpg"])
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/up").symlink_to(tmp_path / "data")
    found = contents(open_dataset(tmp_path / "data").whole, tmp_path / "data")
    assert found == {"cat/1.jpg": 0, "dog/2.jpg": 1, "owl/3.jpg": 2}


@pytest.mark.parametrize("names", [[], ["1.jpg"], ["train/1.jpg", "test/2.jpg"]])
def test_a_folder_without_classes_is_explained(tmp_path, names):
    fill(tmp_path, names)
    with pytest.raises(UserError, match="no class folders"):
        open_dataset(tmp_path)
