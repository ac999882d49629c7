"""`flax-inception summary`."""

import json
import tomllib
from pathlib import Path

import pytest
from PIL import Image

import flax_inception as fi
from flax_inception.cli import main
from tests.inference.small_models import model_of


@pytest.fixture
def summary(capsys, monkeypatch):
    def run(*arguments, columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        with pytest.raises(SystemExit) as exit:
            main(["summary", *map(str, arguments)])
        assert exit.value.code == 0
        return capsys.readouterr().out

    return run


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_one_row_for_each_stage(summary):
    table = rows(summary("googlenet"))
    assert "inception3a 28x28x256 163,696 128,049,152" in table
    assert "maxpool3 14x14x480" in table
    assert "total 6,998,552 1,582,671,872" in table
    assert "3,165,343,744 FLOPs an image (2 x MACs)" in table
    assert sum(row.startswith("inception") for row in table) == 9


def test_several_networks_stand_side_by_side(summary):
    assert "lenet alexnet" in rows(summary("lenet", "alexnet", columns=120))
    table = rows(summary("vgg16", "googlenet_torchvision"))  # the widest numbers and name
    assert "vgg16 224x224x3 138,357,544 15,470,264,320 30,940,528,640" in table
    assert "googlenet_torchvision 224x224x3 6,624,904 1,498,376,192 2,996,752,384" in table


def test_json_is_one_object_a_line_beside_a_plot(summary, tmp_path):
    output = summary("lenet", "alexnet", "--json", "--plot", tmp_path / "costs.png")
    lenet, alexnet = map(json.loads, output.splitlines())
    assert (lenet["name"], lenet["params"], lenet["macs"]) == ("lenet", 61_706, 416_520)
    assert (alexnet["name"], alexnet["flops"]) == ("alexnet", 2 * 714_188_480)
    first = {"name": "conv1", "shape": [28, 28, 6], "params": 156, "macs": 28 * 28 * 25 * 6}
    assert lenet["stages"][0] == first
    with Image.open(tmp_path / "costs.png") as picture:
        _, colour = max(
            picture.convert("RGB").getcolors(2**24), key=lambda c: c[0] * (c[1] != (255,) * 3)
        )
    assert colour == (0xF0, 0xA2, 0x4B), "dense layers hold most of both networks' parameters"


def test_another_image_size(summary):
    stages = json.loads(summary("lenet", "--image-size", 28, "--json"))["stages"]
    assert stages[0]["shape"] == [24, 24, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lenet", "googelnet"], "Did you mean 'googlenet'"),
        (["inception_v3.tv_1k"], "Did you mean inception_v3.tv_in1k"),
        (["lenet", "--block", "conv1"], "Add --diagram"),
        (["inception_v3", "--image-size", "74"], "at least 75x75 pixels"),
        (["lenet", "--plot", "costs.txt"], "end its name with .png or .svg or .pdf"),
    ],
)
def test_a_mistake_gets_one_message_and_no_output(arguments, message, capsys):
    with pytest.raises(SystemExit, match=message):
        main(["summary", *arguments])
    assert capsys.readouterr().out == ""


@pytest.mark.filterwarnings("error:Glyph")
def test_a_file_is_counted_and_drawn_with_its_own_shape(summary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_of(fi.create("lenet", num_classes=7), fi.Preprocessing(28)).save("[red]猫")
    for _ in range(2):  # it may replace its own pictures
        table = rows(summary("[red]猫", "--diagram", "blocks.svg", "--plot", "costs.png"))
    assert {"[red]猫", "input 28x28x3", "conv1 24x24x6 456 259,200", "fc3 7 595 588"} <= {*table}
    assert "24x24x6" in (tmp_path / "blocks.svg").read_text()


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"flax-inception {project['version']}\n"
