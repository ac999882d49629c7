import os
import unicodedata
from pathlib import Path

import pytest

from flax_inception.data.layout import find_layout
from flax_inception.data.listing import image_files
from flax_inception.errors import UserError


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def pets(*places):
    return [f"{place}/{name}/1.jpg".removeprefix("./") for place in places for name in ("a", "b")]


def found(root):
    """For each split, the class of each file, in order."""
    layout = find_layout(root)
    return [
        [
            (Path(path).relative_to(root).as_posix(), layout.classes[label])
            for path, label in zip(split.paths, split.labels, strict=True)
        ]
        for split in (layout.train, layout.held_out)
        if split
    ]


def expected(*places):
    return [list(zip(pets(place), "ab", strict=True)) for place in places]


@pytest.mark.parametrize(
    ("splits", "others"),
    [
        (["."], ["cover.jpg"]),
        (["train", "val"], [*pets("test", "extra"), "cover.jpg"]),
        (["Training", "Test"], []),
        (["train", "validation"], ["test/1.jpg"]),
        (["train", "test"], ["val/1.jpg"]),
        (["train"], []),
        (["val"], pets("test")),
        (["x"], pets("__MACOSX/x")),
        (["x/y/z"], ["x/cover.png", "docs/a.txt"]),
        (["x/x/train", "x/x/test"], []),
        (["train/train", "test/images"], []),
        (["seg_train/seg_train", "seg_test/seg_test"], ["seg_pred/seg_pred/1.jpg"]),
        (["TrainingSet", "TestSet"], []),
        (["x/train", "x/val"], pets("x/x/train", "x/x/val")),
        (["flowers"], pets("flowers/flowers")),
        (["Plants"], pets("plants/Plants")),
        (["X/train", "X/val"], pets("data/X/train", "data/X/val")),
        (["images"], pets("masks", "annotations")),
        (["train/images", "val/images"], pets("train/masks", "val/masks")),
        (["train", "val"], pets("Train", "Val")),
    ],
    ids=str,
)
def test_an_archive_gives_its_true_classes_and_splits(tmp_path, splits, others):
    touch(tmp_path, pets(*splits) + others)
    assert found(tmp_path) == expected(*splits)
    assert find_layout(tmp_path).train.root == tmp_path / splits[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no class folders"),
        (["1.jpg"], "no class folders"),
        (["train/1.jpg", "test/2.jpg"], "no class folders"),
        (["train/train/cat.1.jpg", "test1/test1/1.jpg"], "no class folders"),
        (["images/1.jpg", "annotations/trimaps/1.png"], "no class folders"),
        (["x/images/1.jpg", "x/annotations/1.xml"], "no class folders"),
        ([*pets("train"), "test/1.jpg"], "not in class folders.*train as the data"),
        ([*pets("train"), "test/test/1.jpg"], "not in class folders"),
        ([*pets("train"), "val/images/1.jpg"], "not in class folders"),
        (["train/cat/1.jpg", "val/cats/1.jpg"], "lacks: cats"),
        (pets("train", "dev"), "looks like a training split"),
        (pets("train1", "train2", "val"), "looks like a training split"),
        (pets("learn", "val", "test"), "looks like a held-out split"),
        ([*pets("train", "Train", "val"), "Train/a/2.jpg"], "name the same split"),
        ([*pets(".", "x"), "x/a/2.jpg"], "repeats the folders beside it"),
    ],
    ids=str,
)
def test_an_unclear_layout_is_refused_with_its_cause(tmp_path, names, message):
    touch(tmp_path, names)
    with pytest.raises(UserError, match=message):
        find_layout(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["bus/1.jpg", "train/1.jpg", "train/steam/2.jpg"],
        ["bullet_train/1.jpg", "oval/1.jpg", "test_tube/1.jpg"],
        ["cat/2023/1.jpg", "cat/2024/1.jpg", "dog/2023/1.jpg", "dog/2024/1.jpg"],
        ["cat/2024/1.jpg"],
        ["cat/images/1.jpg"],
        ["mask/1.jpg", "no_mask/1.jpg"],
        ["A/1.jpg", "a/1.jpg"],
        ["a/1.jpg", "a/m/1.jpg", "a/z.jpg", "b/a/1.jpg"],
    ],
    ids=str,
)
def test_a_class_holds_every_image_below_it_in_order(tmp_path, monkeypatch, names):
    touch(tmp_path, names)
    assert found(tmp_path) == [[(name, name.split("/")[0]) for name in names]]
    monkeypatch.chdir(tmp_path)
    assert find_layout(".").train.paths == names


def test_masks_inside_a_class_are_not_examples(tmp_path):
    touch(tmp_path, [f"{name}/{kind}/1.png" for name in "ab" for kind in ("images", "masks")])
    assert found(tmp_path) == [[("a/images/1.png", "a"), ("b/images/1.png", "b")]]


def test_a_split_that_lacks_a_class_keeps_the_labels(tmp_path):
    touch(tmp_path, [*pets("train"), "val/b/2023/1.jpg", "val/b/2024/1.jpg"])
    assert find_layout(tmp_path).held_out.labels == [1, 1]


def test_tiny_imagenet_takes_its_labels_from_the_table(tmp_path):
    touch(tmp_path, [f"t/{place}/images/0.JPEG" for place in ("train/a", "train/b", "val", "test")])
    touch(tmp_path, ["t/val/images/1.JPEG"])
    table = tmp_path / "t/val/val_annotations.txt"
    table.write_text("\ufeff0.JPEG\tb\t0\t0\t9\t9\r\n\r\n1.JPEG\ta\t0\t0\t9\t9\r\n", "utf-8")
    held_out = [("t/val/images/1.JPEG", "a"), ("t/val/images/0.JPEG", "b")]
    assert found(tmp_path)[1] == held_out
    assert find_layout(tmp_path / "t/val").train.labels == [0, 1]
    touch(tmp_path, ["t/val/images/2.JPEG"])
    with pytest.raises(UserError, match=r"no class for .*2\.JPEG"):
        find_layout(tmp_path)


def test_litter_is_neither_image_nor_class(tmp_path):
    litter = ["cat/._1.JPG", "cat/.DS_Store", "cat/Thumbs.db", "cat/notes.txt", "docs/a.txt"]
    litter += ["__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg", "cat/.ipynb_checkpoints/1.jpg"]
    images = ["cat/1.JPG", "cat/2021/2.webp", "dog [é] <b>/3.tiff"]
    touch(tmp_path, [*litter, "lost+found/1.jpg", *images])
    assert found(tmp_path) == [[(name, name.split("/")[0]) for name in images]]


def test_two_spellings_of_an_accent_are_one_class(tmp_path):
    other = unicodedata.normalize("NFD", "café")
    touch(tmp_path, ["train/café/1.jpg", f"train/{other}/2.jpg", f"val/{other}/3.jpg"])
    touch(tmp_path, ["train/tea/1.jpg"])
    layout = find_layout(tmp_path)
    assert layout.classes == ("café", "tea")
    assert (layout.train.labels, layout.held_out.labels) == ([0, 0, 1], [0])


@pytest.mark.parametrize("splits", [["."], ["train", "val"]])
def test_each_folder_is_scanned_once_and_no_file_is_asked_about(tmp_path, monkeypatch, splits):
    touch(tmp_path, pets(*splits))
    asked = []
    for name in ("scandir", "stat", "lstat"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda p, c=call, **k: asked.append(str(p)) or c(p, **k))
    find_layout(tmp_path)
    names = [Path(path).name for path in asked]
    assert names.count("a") == names.count("b") == len(splits) and "1.jpg" not in names


def test_links_list_each_file_once_and_in_its_own_class(tmp_path):
    touch(tmp_path, [*pets("data"), "far/1.jpg", "store/blob", "data/loose.jpg"])
    links = {"a/see": "../b", "b/see": "../a", "a/up": "..", "a/top": "../..", "alias": "b"}
    links |= {"a/0.jpg": "../b/1.jpg", "c": "../far", "d": "../far", "b/far.jpg": "../c/1.jpg"}
    links |= {"a/2.jpg": "../../store/blob", "a/3.jpg": "2.jpg", "b/2.jpg": "../loose.jpg"}
    for link, target in links.items():
        (tmp_path / "data" / link).symlink_to(target)
    names = ["a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg", "c/1.jpg"]
    assert found(tmp_path / "data") == [[(name, name[0]) for name in names]]
    assert len(list(image_files(tmp_path / "data"))) == 5


def test_splits_may_be_links_but_share_no_file(tmp_path):
    touch(tmp_path, pets("first", "second"))
    (tmp_path / "train").symlink_to("first")
    (tmp_path / "val").symlink_to("first")
    assert found(tmp_path) == expected("train")
    (tmp_path / "val").unlink()
    (tmp_path / "val").symlink_to("second")
    (tmp_path / "second/a/2.jpg").symlink_to("../../first/a/1.jpg")
    assert found(tmp_path) == expected("train", "val")


def test_a_bad_link_is_listed_to_be_named_as_unreadable(tmp_path):
    touch(tmp_path, ["1.jpg"])
    for link, target in {"loop.jpg": "loop.jpg", "lost.jpg": "gone.jpg", "more": "gone"}.items():
        (tmp_path / link).symlink_to(target)
    with pytest.warns(UserWarning, match="more: the link leads nowhere"):
        names = [Path(path).name for path in image_files(tmp_path)]
    assert names == ["1.jpg", "loop.jpg", "lost.jpg"]


def test_an_unreadable_folder_is_named(tmp_path, monkeypatch):
    def scandir(path, scandir=os.scandir):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    touch(tmp_path, [*pets("."), "a/locked/1.jpg"])
    monkeypatch.setattr(os, "scandir", scandir)
    assert found(tmp_path) == [[("a/1.jpg", "a"), ("a/locked", "a"), ("b/1.jpg", "b")]]
    touch(tmp_path, ["locked/1.jpg"])
    with pytest.raises(UserError, match="locked: Permission denied"):
        find_layout(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        [*pets("data/train", "data/val"), "samples/1.jpg"],
        [f"{version}/{name}/1.jpg" for version in ("colour", "grey") for name in "abcde"],
    ],
)
def test_a_whole_data_set_is_not_taken_for_a_class(tmp_path, names):
    touch(tmp_path, names)
    with pytest.raises(UserError, match="looks like a whole data set"):
        find_layout(tmp_path)


def test_classes_may_have_subfolders_of_the_same_names(tmp_path):
    parts = ["indoors", "outdoors", *map(str, range(2018, 2025))]
    touch(tmp_path, [f"{name}/{part}/1.jpg" for name in "ab" for part in parts])
    assert find_layout(tmp_path).classes == ("a", "b")
