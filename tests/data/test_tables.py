"""CSV files and arrays as data."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flax_inception.data.datasets import open_dataset
from flax_inception.errors import UserError

PETS = {"train/1.png": "cat", "train/2.png": "dog", "train/3.png": "cat"}


@pytest.fixture
def read(tmp_path):
    for name in [*PETS, "test/1.png", "test/2.png", "test/3.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name)

    def read(text, name="train.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return open_dataset(tmp_path / name)

    return read


def labelled(dataset, source):
    names = ("/".join(Path(source.name(i)).parts[-2:]) for i in range(len(source)))
    return {name: dataset.classes[source[i][1]] for i, name in enumerate(names)}


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ntrain/1.png,cat\ntrain/2.png,dog\ntrain/3.png,cat\n",
        "train\\1.png\tcat\ntrain\\2.png\tdog\ntrain\\3.png\tcat",
        "\ufeffid;breed\r\n1;cat\r\n;\r\n\r\n2 ; dog\r\n3;cat\r\n3;cat\r\n",
        'Pets\n\nLabel,size,file,\n"cat","1,5",1.png,\ndog,2,2.png,\ncat,3,3.png,\n',
        'id,label,note\n1,cat,"asleep on\n2"\n2,dog,\n3,cat,\n',
        ",image,animal\n1,1.png,cat\n2,2.png,dog\n3,3.png,cat\n",
    ],
)
def test_the_ways_that_people_save_a_table(read, text):
    dataset = read(text)
    assert labelled(dataset, dataset.examples) == PETS and dataset.test is None


def test_numbers_splits_and_a_missing_first_file(read):
    dataset = read("9,10\n1,2.0\n2,10\n3,10\n")
    assert read("id,region\n1,NA\n2,EU\n").classes == ("EU", "NA")
    assert dataset.classes == ("2", "10") and len(dataset.examples) == 4
    dataset = read("file,y,split\ntrain/1.png,0,train\ntrain/2.png,1,train\ntest/1.png,1,val\n")
    assert labelled(dataset, dataset.held_out) == {"test/1.png": "1"} and dataset.numbered


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,y\n1,a\n2,b\n", {"name": "labels.csv"}, "could be column 1's in .*test"),
        ("id,cat,dog\n1,1,0\n2,0,1\n3,0,1", {}, "any of 2 columns: 'cat', 'dog'"),
        ("id,y\n1,a\n2,\n3,a\n2.png,\n", {}, "Line 3 .* has no label"),
        ("id,y\n1,a\n2,b\n1,b\n", {}, "Line 4 .* An image has one class"),
        ("id,y\n1,cat\n2,\uff43at.\n", {}, "Spell them alike"),
        ("id,y\n1,cat\n2,Cat\n", {}, "Spell them alike"),
        ("id,y\n1,a\n2,b\nTotal,7\n", {}, "Line 4 .* 'Total'"),
        ("id,y\n1,a\n2,b, c\n", {}, "more cells than the header"),
        ('id,y\n1,a\n2,"b\n3,a\n', {}, "Line 3 .* opens a quote"),
        ('id,label,note\n1,a,"big\n2,b,\n3,a,"small"\n', {}, "Line 2 .* opens a quote"),
        ("id,y\n1,a\n2,#N/A\n3,b\n", {}, "Line 3 .* has no label"),
        ("id,y\n1,0\n2,1\n3,NA\n", {}, "Line 4 .* has no label"),
        ("id,y\n7,a\n8,b\n", {}, "No column"),
        ("id,y\n1,é\n", {"encoding": "cp1252"}, "CSV UTF-8"),
        ("", {}, "needs a column of images"),
    ],
)
def test_an_unclear_table_gets_the_cause(read, text, options, message):
    with pytest.raises(UserError, match=message):
        read(text, **options)


def test_arrays_count_as_they_were_handed_over():
    images = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)
    dataset = open_dataset((images, [10.0, 2.0, 10.0]))
    images[:] = 0
    assert dataset.classes == ("2", "10")
    assert (dataset.examples[2][0].max(), dataset.examples[2][1]) == (47, 1)


def test_a_palette_image_gives_its_colours():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 30, 40])
    assert open_dataset(([image] * 2, [0, 1])).examples[0][0][0, 0].tolist() == [200, 30, 40]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.zeros((2, 8, 8)), [0, 1], "not float64"),
        (np.zeros((2, 3, 8, 8), np.uint8), [0, 1], "channels-first"),
        (np.zeros((2, 8, 8), np.uint8), [0], "2 images and 1 labels"),
        (np.zeros((2, 8, 8), np.uint8), np.eye(2), "one-hot"),
        (np.zeros((2, 8, 8), np.uint8), [[0], [0, 1]], "labels are lists"),
        (np.zeros((2, 8, 8), np.uint8), [0, np.nan], "Label 1 is nan"),
    ],
)
def test_unclear_arrays_get_the_cause(images, labels, message):
    with pytest.raises(UserError, match=message):
        open_dataset((images, labels))
