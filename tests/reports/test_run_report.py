import re

import numpy as np
from PIL import Image

from flax_inception.data.preprocessing import Preprocessing
from flax_inception.data.sources import Pictures
from flax_inception.inference.scoring import ExampleScores
from flax_inception.reports import run
from flax_inception.reports.run import run_report
from flax_inception.weights.run import Description

RECORDS = [
    {"step": 1, "loss": 2.0, "accuracy": 0.5, "learning_rate": 0.1}
    | {"held_out_loss": 1.0, "held_out_top1": 0.6}
]


def report(classes, labels, predictions, photos=None):
    rows, labels = np.arange(len(labels)), np.array(labels)
    scores = ExampleScores(
        rows, labels, np.array(predictions), np.full(len(rows), 0.9), 1.0 * rows, rows >= 0
    )
    pictures = Pictures(photos or np.zeros((len(rows), 4, 4, 1), np.uint8), labels)
    description = Description("lenet", {}, Preprocessing(4), tuple(classes), {"module": "<i>"})
    return run_report("lenet", description, RECORDS, scores, pictures)


def matrix(page):
    rows = re.search(r"</thead>(.*?)</table>", page)[1].split("<tr>")[1:]
    return [re.split(r"<td[^>]*>", row)[1:] for row in rows]


def test_the_matrix_counts_and_the_worst_mistake_comes_first():
    page = report(["cat", "dog"], labels=[0, 0, 0, 1, 1], predictions=[0, 1, 1, 1, 0])
    assert "40.00% on 5" in page
    assert matrix(page) == [["1", "2", "1/3"], ["1", "1", "1/2"]]
    assert re.findall(r"image (\d)", page) == ["4", "2", "1"]


def test_a_large_photo_is_decoded_small(tmp_path, monkeypatch):
    Image.new("L", (2400, 1600)).save(tmp_path / "large.jpg")
    monkeypatch.setattr(run, "_thumbnail", lambda image: f"decoded at {image.size}")
    assert "decoded at (300, 200)" in report(["cat", "dog"], [0], [1], [tmp_path / "large.jpg"])


def test_names_stay_text():
    page = report(["<script>alert(1)</script>", "猫 $x^$ [é]"], [0, 1], [1, 0])
    assert "<script>" not in page and "<i>" not in page
    assert "&lt;script&gt;" in page and "猫 $x^$ [é]" in page


def test_a_thousand_classes_show_the_most_confused_on_a_small_page():
    labels = np.arange(50_000) % 1000
    predictions = np.where(labels == 700, 900, labels)
    predictions[:500] = labels[:500] + 1
    page = report([f"class {n}" for n in range(1000)], labels, predictions)
    assert len(matrix(page)) == 20 and len(page) < 300_000
    assert matrix(page)[-2][-2:] == ["50", "0/50"]
