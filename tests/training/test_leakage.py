"""No score counts an image that was learned from. On noise, only such images can score well."""

import shutil
from dataclasses import replace
from pathlib import Path

import chex
import numpy as np
import pytest

from flax_inception import cli
from flax_inception.data.augmentation import Augmentation
from flax_inception.data.datasets import open_dataset
from flax_inception.data.leakage import Unseen
from flax_inception.data.provenance import Provenance
from flax_inception.data.sources import Pictures
from flax_inception.errors import UserError
from flax_inception.inference.bulk import Outputs
from flax_inception.inference.ensemble import Ensemble
from flax_inception.inference.load import load
from flax_inception.inference.scoring import score
from flax_inception.training.holding_out import choose_splits
from flax_inception.training.job import train
from flax_inception.training.recipes import Recipe
from tests.training.toys import metrics_of

MEMORISE = Recipe(model="toy", augmentation=Augmentation(), steps=40, batch_size=32)
# Commit 6f3bea8 trained `base` on the `old_data` below, and then `stopped` and `tuning` from it.
FORMAT_1 = Path(__file__).parent / "format_1"
TRAIN_AND_VAL = "61c900d3d03667a0"  # its fingerprint of a folder with those two splits
HELD_OUT_BY_PATH = {
    *("a/1", "a/14", "a/17", "a/20", "a/21", "b/10", "b/14", "b/19", "b/24", "b/3"),
    *("c/1", "c/17", "c/22", "c/4", "c/9", "d/13", "d/15", "d/2", "d/21", "d/9"),
}


def noise(folder, seed=0, each=25):
    random = np.random.RandomState(seed)
    for name in "abcd":
        (folder / name).mkdir(parents=True)
        for number in range(each):
            (folder / name / f"{number}.pgm").write_bytes(b"P5 8 8 255\n" + random.bytes(64))
    return folder


def names(source):
    return {"/".join(Path(source.name(i)).parts[-2:])[:-4] for i in range(len(source))}


def counts(score):
    return score.count, score.left_out


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return train(None, noise(folder / "data"), folder / "run", recipe=MEMORISE, evaluate_every=20)


def test_renamed_moved_and_copied_images_are_still_known(first, tmp_path, capsys):
    data = noise(tmp_path / "data")
    for path in list(data.glob("*/*")):
        path.rename(path.with_stem(f"photo {path.stem}"))
    first.model.save(tmp_path / "model.safetensors")
    for model in first.model, load(first.folder), load(tmp_path / "model.safetensors"):
        score = model.evaluate(data)
        assert (*counts(score), score.top1) == (20, 80, first.top1)
    assert counts(first.model.evaluate(data, held_out=False)) == (100, 0)
    noise(data / "a" / "new", seed=1, each=1)
    assert counts(first.model.evaluate(data)) == (24, 80)
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["evaluate", str(first.folder), str(data)])
    assert "Left out 80 images" in capsys.readouterr().err


def test_ancestors_and_members_count_too(first, tmp_path):
    both = tmp_path / "both"
    old, new = noise(both / "train"), noise(tmp_path / "new", seed=1)
    child = train(None, new, tmp_path / "child", weights=first.model, steps=1).model
    other = train(None, new, tmp_path / "other", recipe=MEMORISE, steps=1).model
    assert counts(other.evaluate(old)) == (100, 0)
    for model in child, load(tmp_path / "child"), Ensemble([other, first.model]):
        assert counts(model.evaluate(old)) == counts(model.evaluate(new)) == (20, 80)

    shutil.copytree(old, both / "val")
    shutil.rmtree(old)
    shutil.copytree(new, old)
    result = train(None, both, tmp_path / "grandchild", weights=child, steps=1)
    assert counts(result) == counts(result.model.evaluate(both)) == (20, 80)
    with pytest.raises(UserError, match=r"learned from all 100.*--all"):
        result.model.evaluate(new)


def test_going_on_with_more_images_holds_out_only_unseen_ones(first, tmp_path):
    data = noise(tmp_path)
    for name in "abcd":
        noise(data / name / "more", seed=ord(name), each=5)
    splits = choose_splits(open_dataset(data), first.model.trained_on, None)
    assert (len(splits.dataset.held_out), splits.left_out) == (36, 0)
    assert not np.isin(splits.dataset.held_out.digests, first.model.trained_on.digests).any()


def test_copies_of_training_images_in_a_validation_folder_are_not_scored(tmp_path):
    noise(tmp_path / "train"), noise(tmp_path / "val", each=5)  # both start with the same 20
    shutil.copytree(noise(tmp_path / "more", seed=1, each=1), tmp_path / "val" / "a" / "more")
    shutil.rmtree(tmp_path / "more")
    result = train(None, tmp_path, tmp_path / ".run", recipe=MEMORISE, steps=1)
    assert counts(result) == (4, 20)
    shutil.rmtree(tmp_path / "val" / "a" / "more")
    with pytest.raises(UserError, match="also a training image"):
        train(None, tmp_path, tmp_path / ".other", recipe=MEMORISE)


def test_a_run_that_was_tuned_on_part_of_its_data_is_scored_on_the_fifth(tmp_path):
    data = noise(tmp_path / "data")
    result = train(None, data, tmp_path / "run", recipe=MEMORISE, steps=1, hold_out=0.1)
    assert (result.count, result.model.evaluate(data).count) == (8, 20)


def test_a_run_resumes_on_renamed_images_and_not_on_edited_ones(first, tmp_path):
    data, run = noise(tmp_path / "data"), shutil.copytree(first.folder, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "40")
    (data / "a" / "0.pgm").rename(data / "a" / "zero.pgm")
    resumed = train(None, data, run, recipe=MEMORISE)
    chex.assert_trees_all_equal(resumed.model.variables, first.model.variables)
    (data / "c" / "7.pgm").write_bytes((data / "c" / "7.pgm").read_bytes()[:-1] + b"!")
    with pytest.raises(UserError, match="other data"):
        train(None, data, run, recipe=MEMORISE)


@pytest.fixture
def old_data(tmp_path):
    data = noise(tmp_path / "noise")
    (data / "a" / "link.pgm").symlink_to("0.pgm")  # format 1 counted that file twice
    return data


@pytest.fixture
def base():
    return load(FORMAT_1 / "base.safetensors")


def test_a_format_1_model_keeps_its_split_by_path(base, old_data):
    for held_out in None, True:
        score = base.evaluate(old_data, held_out=held_out)
        assert (score.count, score.top1) == (20, 0.45)
        assert score.loss == pytest.approx(1.6362518, abs=1e-5)
    assert load(FORMAT_1 / "tuning.safetensors").evaluate(old_data).count == 20


def test_a_format_1_model_is_scored_on_new_data_but_not_on_its_own_changed(
    base, old_data, tmp_path
):
    assert base.evaluate(noise(tmp_path / "new", seed=1)).count == 100
    (old_data / "a" / "5.pgm").unlink()
    with pytest.raises(UserError, match=r"seems to have learned.*--held-out"):
        base.evaluate(old_data)
    assert base.evaluate(old_data, held_out=True).top1 == 0.45


def test_going_on_from_a_format_1_model_keeps_its_split_and_records_it(base, old_data, tmp_path):
    assert names(choose_splits(open_dataset(old_data), base.trained_on, None).dataset.held_out) == (
        HELD_OUT_BY_PATH
    )
    train(None, old_data, tmp_path / "child", weights=base, steps=1)
    assert metrics_of(tmp_path / "child", "held_out_top1")[0] == (0, 0.45)
    (old_data / "a" / "5.pgm").unlink()
    changed = choose_splits(open_dataset(old_data), base.trained_on, None)
    assert names(changed.dataset.held_out) == HELD_OUT_BY_PATH
    assert counts(load(tmp_path / "child").evaluate(old_data)) == (20, 79)
    assert not load(tmp_path / "child").trained_on.format_1  # its own heirs split by content


def test_a_format_1_model_knows_its_folder_as_one_split_of_two(base, old_data, tmp_path):
    both = noise(tmp_path / "both" / "train", seed=1).parent
    old_data.rename(both / "val")
    assert base.evaluate(both).count == 20


def test_a_format_1_model_knows_each_split_of_its_folder(base, tmp_path):
    noise(tmp_path / "train"), noise(tmp_path / "val", seed=1, each=5)
    model = replace(base, trained_on=Provenance(format_1=(TRAIN_AND_VAL,)))
    assert counts(model.evaluate(tmp_path / "val")) == (20, 0)
    with pytest.raises(UserError, match="learned from all 100"):
        model.evaluate(tmp_path / "train")
    with pytest.raises(UserError, match="also a training image"):
        choose_splits(open_dataset(tmp_path / "train"), model.trained_on, None)


def test_a_format_1_model_that_is_always_right_gives_itself_away_by_its_confidence():
    suspects, zeros = np.arange(100) >= 20, np.zeros(100, int)
    images = Unseen(Pictures(np.zeros((100, 1, 1, 1), np.uint8)), suspects=suspects)

    def scored(sure):
        values = np.log(np.column_stack([sure, 1 - sure]))
        return score([Outputs(np.arange(100), zeros, values, ())], images, np.arange(2), "ab")

    sure = np.linspace(0.6, 0.99, 100)
    assert scored(np.random.RandomState(0).permutation(sure)).top1 == 1
    with pytest.raises(UserError, match="seems to have learned"):
        scored(sure)


def test_a_stopped_format_1_fine_tune_ends_as_it_would_have(old_data, tmp_path):
    run = shutil.copytree(FORMAT_1 / "stopped", tmp_path / "run")
    settings = {"weights": FORMAT_1 / "base.safetensors", "freeze": False, "steps": 12}
    result = train(None, old_data, run, **settings, log_every=1, devices=2)
    for key in "loss", "held_out_loss":
        expected = dict(metrics_of(FORMAT_1 / "stopped", key))
        assert {step: dict(metrics_of(run, key))[step] for step in expected} == pytest.approx(
            expected, rel=1e-4
        )
    assert result.count == load(run).evaluate(old_data).count == 20


def test_a_format_1_run_with_nothing_unseen_to_score_can_still_finish(base, old_data):
    (fingerprint,) = load(FORMAT_1 / "tuning.safetensors").trained_on.format_1
    with pytest.warns(UserWarning, match="all training images"):
        splits = choose_splits(open_dataset(old_data).for_tuning(), base.trained_on, fingerprint)
    assert (splits.fingerprint, len(splits.dataset.held_out)) == (fingerprint, 8)
