"""Precision, recall and their kin are scikit-learn's, and their output is bounded."""

import json

import numpy as np
import pytest
from sklearn import metrics

from flax_inception.inference.scoring import score_examples, summarise
from flax_inception.reports.scores import as_json, as_text


def scored(classes, seed):
    random = np.random.default_rng(seed)
    true, logits = random.integers(0, 6, 40), random.normal(size=(40, classes))
    logits[:, 0] = -9  # never predicted, as the classes from 6 on are never true
    logits[np.arange(40), true] += 1
    labels = [f"class {index}" for index in range(classes)]
    score = summarise(score_examples(logits, true, np.arange(40)), labels)
    return score, labels, true, logits.argmax(1)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(5))
def test_the_scores_are_scikit_learns(seed):
    score, labels, *pair = scored(8, seed)
    found = json.loads(json.dumps(as_json(score)))
    macro = metrics.precision_recall_fscore_support(*pair, average="macro", zero_division=0)
    assert [found[name] for name in ("precision", "recall", "f1")] == pytest.approx(macro[:3])
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
    assert found["confusion_matrix"] == metrics.confusion_matrix(*pair, labels=range(8)).tolist()
    each = metrics.precision_recall_fscore_support(
        *pair, labels=np.unique(pair[0]), zero_division=0
    )
    for name, expected in zip(("precision", "recall", "f1", "count"), each, strict=True):
        assert [row[name] for row in found["per_class"]] == pytest.approx(expected)
    assert f"F1 {macro[2]:.2%}" in as_text(score, labels)


def test_a_thousand_classes_give_only_the_cells_that_are_not_zero():
    score, labels, *_ = scored(1000, 0)
    assert len(json.dumps(as_json(score))) < 3000 and len(as_text(score, labels)) < 2000
    assert sum(count for *_, count in as_json(score)["confusion"]) == 40
