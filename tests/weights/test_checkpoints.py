"""Checkpoints: what passes, what is kept, and what a resume falls back on."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from flax_inception.errors import UserError
from flax_inception.weights import checkpoints, run, storage, trees
from tests.training.toys import GREY, wait_until

FORMAT_1 = Path(__file__).parent / "run_format_1"


def tree(seed):
    return {"layer": {"w": np.random.default_rng(seed).normal(size=500).astype(np.float32)}}


def save(folder, scores, offset=0):
    with closing(checkpoints.CheckpointWriter(folder)) as writer:
        for step, top1 in scores.items():
            writer.save(step, tree(step + offset), tree(100 + step), top1)


def new_run(path, seed=0):
    folder = storage.locate(path)
    run.write_description(folder, run.Description("toy", {}, GREY, ("a", "b"), {"seed": seed}))
    save(folder, {1: 0.9, 2: None})
    return folder


@pytest.fixture
def folder(tmp_path):
    return new_run(tmp_path / "run")


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in found}


def kept(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def flip_a_weight(folder, step, item="model"):
    file = max(Path(folder, "checkpoints", str(step), item).glob("*/d/*"), key=os.path.getsize)
    content = bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)


def test_the_items_are_orbax_trees(folder):
    with ocp.PyTreeCheckpointer() as reader:
        np.testing.assert_equal(reader.restore(folder / "checkpoints" / "2" / "model"), tree(2))


def test_long_arrays_come_back_from_files_of_their_own(tmp_path):
    tree = {"weight": np.random.default_rng(0).random(trees.LONG_ARRAY, np.float32)}
    trees.write_tree(tmp_path / "tree", tree)
    assert not list(tmp_path.glob("tree/*ocdbt*"))
    np.testing.assert_array_equal(trees.read_tree(tmp_path / "tree")["weight"], tree["weight"])


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "a[1]*?%20#|", "logs:/a.__lock/b~"])
def test_any_path_will_do(tmp_path, name):
    folder = new_run(tmp_path / name)
    np.testing.assert_equal(checkpoints.recover(folder, pytest.fail).model, tree(2))


def test_no_flipped_bit_gives_other_weights(folder):
    random, refused = np.random.default_rng(0), 0
    for name, content in sorted(files(folder / "checkpoints" / "2").items()):
        file = Path(folder, "checkpoints", "2", name)
        for place in random.integers(len(content), size=6) if content else ():
            flipped = content[place] ^ 1 << random.integers(8)
            file.write_bytes(content[:place] + bytes([flipped]) + content[place + 1 :])
            try:
                found = checkpoints.read_step(folder, 2)
            except checkpoints.DamagedCheckpoint:
                refused += 1
            else:
                np.testing.assert_equal(found, (2, tree(2), tree(102), None))
        file.write_bytes(content)
    assert refused > 20


def from_another_run(folder):
    shutil.rmtree(folder / "checkpoints" / "2")
    new_run(folder.parent / "other", seed=1).joinpath("checkpoints/2").rename(
        folder / "checkpoints" / "2"
    )


def from_another_step(folder):
    shutil.rmtree(folder / "checkpoints" / "2")
    shutil.copytree(folder / "checkpoints" / "1", folder / "checkpoints" / "2")


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda folder: flip_a_weight(folder, 2), "damaged"),
        (lambda folder: flip_a_weight(folder, 2, "state"), "damaged"),
        (lambda folder: (folder / "checkpoints/2/checksums.json").unlink(), "no checksums.json"),
        (from_another_run, "another run"),
        (from_another_step, "belongs to step 1"),
    ],
)
def test_a_resume_falls_back_and_keeps_what_is_damaged(folder, harm, said):
    harm(folder)
    damaged, warnings = files(folder / "checkpoints" / "2"), []
    found = checkpoints.recover(folder, warnings.append)
    np.testing.assert_equal(found, (1, tree(1), tree(101), 0.9))
    assert [said in warning and "checkpoints/2" in warning for warning in warnings] == [True]
    np.testing.assert_equal(run.read_run(folder).variables, tree(1))

    save(folder, {2: None})
    flip_a_weight(folder, 2)
    save(folder, {2: None})
    assert files(folder / "damaged" / "2") == damaged and (folder / "damaged" / "2-2").exists()
    assert checkpoints.recover(folder, pytest.fail).step == 2


def test_without_a_sound_checkpoint_nothing_is_touched(folder):
    flip_a_weight(folder, 1)
    flip_a_weight(folder, 2)
    before = files(folder)
    with pytest.raises(UserError, match="no sound checkpoint"):
        checkpoints.recover(folder, pytest.fail)
    assert files(folder) == before


def test_the_newest_three_and_the_best_are_kept_across_restarts(folder):
    save(folder, {3: 0.5, 4: None})
    save(folder, {5: 0.7, 6: None, 7: 0.8})
    assert kept(folder) == list("1567")


def test_a_step_is_replaced_with_its_score(folder):
    save(folder, {2: 0.95}, offset=50)
    save(folder, {3: None, 4: None, 5: None})
    np.testing.assert_equal(checkpoints.read_step(folder, 2), (2, tree(52), tree(102), 0.95))
    assert kept(folder) == list("2345") and not (folder / "damaged").exists()


def test_only_what_is_sound_and_ours_is_deleted_or_counts_as_the_best(folder):
    save(folder, {3: 0.8})
    flip_a_weight(folder, 1)
    for name in ("2/notes.txt", "0/theirs", "007/theirs", "best/theirs"):
        storage.write_whole(folder / "checkpoints" / name, b"theirs")
    (folder / "checkpoints" / "9.orbax-checkpoint-tmp").mkdir()
    before = files(folder)
    save(folder, {4: 0.1, 5: None, 6: None, 7: None})
    assert kept(folder) == ["0", "007", *"123567", "best"]
    assert before.items() <= files(folder).items()


@pytest.mark.parametrize("name", ["_CHECKPOINT_METADATA", "metrics/metrics", "state/_METADATA"])
@pytest.mark.parametrize("content", [b"\xff{", b"[]"])
def test_an_older_format_1_checkpoints_damage_stops_nothing(tmp_path, name, content):
    folder = storage.locate(shutil.copytree(FORMAT_1, tmp_path / "run"))
    (folder / "checkpoints" / "20" / name).write_bytes(content)
    found = checkpoints.recover(folder, pytest.fail)
    assert found.step == 40 and found.top1 == 343 / 359
    save(folder, {50: None, 60: None})
    assert checkpoints.recover(folder, pytest.fail).step == 60
    assert ("20" in kept(folder)) == (name != "_CHECKPOINT_METADATA")  # which nothing reads


def test_a_failed_save_is_reported_before_the_next_one(folder, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "rename", fail)
    with closing(checkpoints.CheckpointWriter(folder)) as writer:
        writer.save(2, tree(0), tree(0), None)
        with pytest.raises(UserError, match="No space left"):
            wait_until(writer.check)
    assert kept(folder) == ["1", "2"]
    np.testing.assert_equal(checkpoints.read_checkpoint(folder, 2, "model"), tree(2))
