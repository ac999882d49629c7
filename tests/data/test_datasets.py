import gzip
import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError
from tests.data.pictures import fill, numbered, photo

FASHION = Path("/usr/share/datasets/fashion-mnist")


def contents(source, root):
    return {
        Path(source.name(i)).relative_to(root).as_posix(): source[i][1] for i in range(len(source))
    }


def test_digits_are_uci_with_a_fixed_fifth_held_out():
    digits = open_dataset("digits")
    assert (len(digits.train), len(digits.held_out)) == (1438, 359)
    assert (digits.image_size, digits.channels, digits.whole) == (8, 1, None)
    assert not set(digits.train.rows) & set(digits.held_out.rows)
    assert digits.held_out.rows[:5].tolist() == [
        4,
        5,
        6,
        9,
        14,
    ]  # published accuracies depend on this split
    counts = np.bincount(np.r_[digits.train.strata(), digits.held_out.strata()])
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert np.max(digits.train.picture(1)) == 255


def test_tuning_holds_out_part_of_the_training_split():
    digits = open_dataset("digits")
    tuning = digits.for_tuning(0.1)
    parts = [[s.name(i) for i in range(len(s))] for s in (tuning.train, tuning.held_out)]
    assert sorted(parts[0] + parts[1]) == sorted(map(digits.train.name, range(1438)))
    assert len(parts[1]) == pytest.approx(144, abs=5) and tuning.fingerprint != digits.fingerprint


def test_a_folder_gets_a_fifth_of_each_class_held_out_wherever_it_lies(tmp_path):
    sizes = {"cat": 20, "dog": 2, "owl": 1}
    fill(tmp_path / "a", [f"{name}/{i}.png" for name in sizes for i in range(sizes[name])])
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    data, moved = open_dataset(tmp_path / "a"), open_dataset(f"{tmp_path}/moved/")
    assert data.classes == ("cat", "dog", "owl") and (data.image_size, data.channels) == (None, 3)
    assert np.bincount(data.train.strata()).tolist() == [16, 1, 1] and len(data.whole) == 23
    assert contents(data.held_out, tmp_path / "a") == contents(moved.held_out, tmp_path / "moved")
    assert data.fingerprint == moved.fingerprint
    photo(seed=99).save(tmp_path / "moved/cat/0.png")
    assert open_dataset(tmp_path / "moved").fingerprint != data.fingerprint
    fill(tmp_path / "a", ["owl/new.png"])
    assert open_dataset(tmp_path / "a").fingerprint != data.fingerprint


def test_new_photos_do_not_redraw_the_held_out_ones(tmp_path, monkeypatch):
    def lowest(names):
        return sorted(names, key=lambda n: hashlib.sha256(Path(n).read_bytes()).digest()[7::-1])

    monkeypatch.chdir(tmp_path)
    cats, owls = ([f"{name}/{i}.bmp" for i in range(23)] for name in ("cat", "owl"))
    for seed, name in enumerate(owls + cats):
        Path(name).parent.mkdir(exist_ok=True)
        photo(seed=seed).save(name)
        if seed >= 43:
            present, data = cats[: seed - 22], open_dataset(".")
            count = round(len(present) / 5)
            held, tuning = (set(contents(d.held_out, ".")) for d in (data, data.for_tuning(0.125)))
            assert held == {*lowest(present)[:count], *lowest(owls)[:5]}
            assert tuning == {*lowest(present)[count : count + 2], *lowest(owls)[5:7]}


def test_names_and_copies_take_no_image_across_the_split(tmp_path):
    paths = fill(tmp_path, [f"{name}/{i}.png" for name in ("cat", "owl") for i in range(20)])
    before = open_dataset(tmp_path)
    order, held = before.train.digests.tolist(), set(before.held_out.digests)
    for path, number in zip(paths, np.random.default_rng(0).permutation(40), strict=True):
        path.rename(path.with_name(f"new {number}.png"))
    renamed = open_dataset(tmp_path)
    assert renamed.train.digests.tolist() == order and renamed.fingerprint == before.fingerprint
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    copied = open_dataset(tmp_path)
    assert set(copied.held_out.digests) == held and set(copied.train.digests) == set(order)


def test_a_folder_of_small_grey_images_says_so(tmp_path):
    for path in fill(tmp_path, ["a/1.png", "b/1.png"]):
        photo(28, 28).convert("L").save(path)
    data = open_dataset(tmp_path)
    assert (data.image_size, data.channels) == (28, 1)


@pytest.mark.parametrize("name", ["mnist", ""])
def test_a_wrong_name_lists_the_choices(name):
    with pytest.raises(UserError, match=r"folder or a CSV file.*digits, synthetic or tfds:NAME"):
        open_dataset(name)


def write_idx(folder, pattern, pack):
    for split, count in (("train", 12), ("t10k", 5)):
        arrays = {"images": numbered(count)[..., 0], "labels": np.arange(count, dtype="u1") % 3}
        for kind, array in arrays.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = folder / pattern.format(split, kind, array.ndim)
            path.write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize(
    ("pattern", "pack"),
    [
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte", bytes),
    ],
)
def test_idx_files_read_however_they_were_saved(tmp_path, pattern, pack):
    write_idx(tmp_path, pattern, pack)
    data = open_dataset(tmp_path)
    assert (len(data.train), len(data.held_out), data.classes) == (12, 5, ("0", "1", "2"))
    np.testing.assert_array_equal(data.train[11][0], np.full((4, 4, 1), 11))
    assert data.train[11][1] == 2 and (data.image_size, data.channels) == (4, 1)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_or_missing_idx_file_is_named(tmp_path, pack):
    write_idx(tmp_path, "{}-{}-idx{}-ubyte", pack)
    path = tmp_path / "t10k-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="t10k-images-idx3-ubyte is no whole IDX file"):
        open_dataset(tmp_path)
    path.unlink()
    with pytest.raises(UserError, match="t10k-labels-idx1-ubyte lacks its partner"):
        open_dataset(tmp_path)


@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_gets_its_class_names():
    data = open_dataset(FASHION)
    assert (len(data.train), len(data.held_out), data.image_size) == (60_000, 10_000, 28)
    assert data.classes[data.train[0][1]] == "Ankle boot"
