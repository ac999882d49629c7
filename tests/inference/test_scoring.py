from dataclasses import replace

import numpy as np
import pytest

from flax_inception.data.dataset import Dataset
from flax_inception.data.datasets import open_dataset
from flax_inception.data.sources import Pictures
from flax_inception.errors import UserError
from flax_inception.inference.scoring import match_classes
from tests.data.pictures import fill
from tests.inference.small_models import LABELS, WORDNET_IDS, probabilities, small_model


def named(*classes, numbered=False):
    return replace(Dataset.of(classes, Pictures([]), Pictures([]), b""), numbered=numbered)


def test_classes_match_by_name_or_wordnet_id_never_by_position():
    data = named("owl", "n00000001", "Sea_Lion", "t-shirt top", "cafe\u0301 <b>[red]")
    assert match_classes(data, LABELS, WORDNET_IDS).tolist() == [3, 1, 2, 6, 5]


def test_numbered_folders_match_by_name_too():
    labels = sorted(map(str, range(11)))  # "0", "1", "10", "2"...
    data = named(*map(str, range(11)), numbered=True)
    assert match_classes(data, labels, None).tolist() == [0, 1, 3, 4, 5, 6, 7, 8, 9, 10, 2]


def test_data_with_label_numbers_fits_a_model_without_names():
    assert match_classes(named("b", "a", numbered=True), ("0", "1"), None).tolist() == [0, 1]
    with pytest.raises(UserError, match="no single class called 'b'"):
        match_classes(named("b", "a"), ("0", "1"), None)


def test_an_unknown_or_ambiguous_class_is_an_error():
    with pytest.raises(UserError, match=r"'dogs'.*WordNet id.*nearest labels are 'dog'"):
        match_classes(named("cat", "dogs"), LABELS, WORDNET_IDS)
    labels = ("Cardigan", "cardigan")
    assert match_classes(named("cardigan"), labels, None).tolist() == [1]
    with pytest.raises(UserError, match="no single class"):
        match_classes(named("CARDIGAN"), labels, None)


def test_scores_equal_their_definitions(tmp_path):
    model, truth = small_model(), np.repeat([0, 1, 2, 3], [5, 10, 3, 2])
    paths = fill(tmp_path, [f"{LABELS[label]}/{i}.png" for i, label in enumerate(truth)])
    (tmp_path / "dog/broken.jpg").write_bytes(b"")
    expected = probabilities(model, [model.preprocessing.crop(path) for path in paths])
    own = expected[np.arange(20), truth]
    rank = (expected > own[:, None]).sum(1)
    assert 0 < (rank < 1).mean() < (rank < 5).mean() < 1  # or the test would show little

    with pytest.warns(UserWarning, match="broken"):
        score = model.evaluate(tmp_path)
    assert (score.count, score.top1, score.top5) == (20, (rank < 1).mean(), (rank < 5).mean())
    assert score.loss == pytest.approx(-np.log(own).mean(), abs=1e-5)
    assert len(score.unreadable) == 1
    per_class = [(i, LABELS[i], sum(truth == i), (rank[truth == i] < 1).mean()) for i in range(4)]
    assert list(score.per_class) == per_class


def test_a_split_is_scored_where_there_is_one_or_on_request(tmp_path):
    model = small_model()
    fill(tmp_path, [f"train/cat/{i}.png" for i in range(10)] + ["val/cat/1.png", "val/cat/2.png"])
    assert model.evaluate(tmp_path).count == 2
    assert model.evaluate(tmp_path / "train").count == 10
    assert model.evaluate(tmp_path / "train", held_out=True).count == 2
    assert model.evaluate(open_dataset(tmp_path).for_tuning(0.2)).count == 2
