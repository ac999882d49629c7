from dataclasses import replace

import numpy as np
import pytest

from flax_inception.data.dataset import Dataset
from flax_inception.data.datasets import open_dataset
from flax_inception.data.sources import Pictures
from flax_inception.errors import UserError
from flax_inception.inference.classes import match_classes
from flax_inception.inference.ensemble import Ensemble
from flax_inception.weights.imagenet import default_classes
from flax_inception.weights.labels import ClassNumbers
from tests.data.pictures import fill
from tests.inference.small_models import (
    LABELS,
    WORDNET_IDS,
    Small,
    plain_logits,
    probabilities,
    small_model,
)


def named(*classes, numbered=False):
    return Dataset(classes, Pictures([]), numbered=numbered)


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


def test_folders_named_by_class_index():
    folders = sorted(map(str, range(1000)))
    for classes, first in (1000, 0), (1001, 1):
        found = match_classes(named(*folders), *default_classes(classes))
        assert found.tolist() == [first + int(name) for name in folders]
    assert match_classes(named("007", "100"), *default_classes(1000)).tolist() == [7, 100]
    assert match_classes(named("0", "1"), ("cat", "dog"), None).tolist() == [0, 1]
    for ambiguous in ("1", "2"), ("0", "3"):
        with pytest.raises(UserError, match="no single class"):
            match_classes(named(*ambiguous), ("cat", "dog", "owl"), None)


def test_placeholders_match_only_where_every_order_agrees():
    for names in map(str, range(10)), (f"{n:02}" for n in range(12)):
        data = named(*names)
        count = len(data.classes)
        assert match_classes(data, ClassNumbers.up_to(count), None).tolist() == [*range(count)]
    for names in sorted(map(str, range(12))), ("1", "2"), ("cat", "dog"):
        with pytest.raises(UserError, match="--labels FOLDER"):
            match_classes(named(*names), ClassNumbers.up_to(12), None)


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
    assert [row[:4] for row in score.per_class] == per_class


def test_a_split_is_scored_where_there_is_one_or_on_request(tmp_path):
    model = small_model()
    fill(tmp_path, [f"train/cat/{i}.png" for i in range(10)] + ["val/cat/1.png", "val/cat/2.png"])
    assert model.evaluate(tmp_path).count == 2
    assert model.evaluate(tmp_path / "train").count == 10
    assert model.evaluate(tmp_path / "train", held_out=True).count == 2
    assert model.evaluate(open_dataset(tmp_path).for_tuning(0.2)).count == 2


def test_one_logit_is_a_sigmoid(tmp_path):
    model = small_model()
    head = {name: value[..., :1] for name, value in model.variables["params"]["fc"].items()}
    variables = {**model.variables, "params": {**model.variables["params"], "fc": head}}
    model = replace(
        model, module=Small(1), variables=variables, labels=("no", "yes"), wordnet_ids=None
    )
    paths = fill(tmp_path, ["no/1.png", "yes/1.png"])
    yes = 1 / (1 + np.exp(-plain_logits(model, [model.preprocessing.crop(p) for p in paths])[:, 0]))
    for classifier in model, Ensemble([model, model]):
        found = [{p.label: p.probability for p in row} for row in classifier.predict(paths)]
        assert found == [pytest.approx({"no": 1 - p, "yes": p}, abs=1e-6) for p in yes]
    assert model.evaluate(tmp_path).loss == pytest.approx(-np.log((1 - yes[0]) * yes[1]) / 2, 1e-5)
