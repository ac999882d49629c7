"""`predict`, `evaluate` and `embed`."""

import csv
import json
import os
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flax_inception import cli, models
from flax_inception.compiler import platforms
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.inference import load as load_file
from flax_inception.inference.load import load
from tests.data.pictures import fill
from tests.inference.small_models import LABELS, model_of, small_model

GREY = Preprocessing(32, mean=(0.5,), std=(0.5,))
NAMES = ["cat/2.png", "cat/[red] é <b> $x^$.png", "dog/1.png", "owl/3.png"]


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """Run a command in a folder of photos, with `model` as "small": status, output, errors."""
    fill(tmp_path / "photos", NAMES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platforms, "setup", lambda: None)
    monkeypatch.setattr(
        load_file, "load", lambda name, **told: model if name == "small" else load(name, **told)
    )

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(arguments)
        return stop.value.code, *capsys.readouterr()

    return command


def objects(out):
    return [json.loads(line) for line in out.splitlines()]


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_predict_keeps_the_order_and_the_names(run, model):
    inputs = ["photos/owl/3.png", "photos/cat", "photos/dog"]
    paths = [f"photos/{NAMES[i]}" for i in (3, 0, 1, 2)]
    status, out, err = run("predict", "small", *inputs, "--json", "--top", "2")
    assert (status, err) == (0, "")
    assert objects(out) == [
        {"path": path, "predictions": [p._asdict() for p in predictions]}
        for path, predictions in zip(paths, model.predict(paths, 2), strict=True)
    ]
    _, out, _ = run("predict", "small", *inputs, "--top", "7")
    assert out.splitlines()[::8] == paths and all(label in out for label in LABELS)


def test_a_saved_model_predicts_the_same_alone_and_with_itself(run):
    lenet = model_of(models.create("lenet", num_classes=len(LABELS)), GREY)
    lenet.save("lenet.safetensors")
    expected = [row[0].probability for row in lenet.predict("photos")]
    for options in ([], ["--ensemble", "lenet.safetensors"]):
        _, out, _ = run("predict", "lenet.safetensors", "photos", "--json", *options)
        found = [line["predictions"][0]["probability"] for line in objects(out)]
        assert found == pytest.approx(expected)
    explain = ["--explain", "a.svg", "--class", "sea_lion", "--layer", "pool1"]
    assert run("predict", "lenet.safetensors", "photos", "--top", "1", *explain)[0] == 0
    picture = Path("a.svg").read_text()
    assert picture.count("<!-- pool1") == 4 <= picture.count("<!-- sea lion -->")


def test_bad_files_are_named_and_the_rest_is_kept(run):
    Path("photos/owl/3.png").write_bytes(b"")
    for command, options in [
        ("predict", ["--json", "--csv", "out.csv", "--top", "1"]),
        ("evaluate", ["--json"]),
        ("embed", ["--out", "out.npz"]),
    ]:
        status, out, err = run(command, "small", "photos", *options)
        assert status == 1 and err.count("Cannot read photos/owl/3.png: empty") == 1
        if command != "embed":
            assert (len(objects(out)) if command == "predict" else json.loads(out)["count"]) == 3
    good = [f"photos/{name}" for name in NAMES[:3]]
    assert [row["path"] for row in rows("out.csv")] == np.load("out.npz")["paths"].tolist() == good


def test_names_stay_text_in_terminals_and_spreadsheets(run):
    names = ["=cmd().png", "@a;=b.png", "\x1b[2J\n.png", os.fsdecode(b"\xff.png")]
    fill(Path(), names)
    _, out, _ = run("predict", "small", *names, "--csv", "out.csv", "--top", "7")
    assert out.splitlines()[::8] == [*names[:2], r"\x1b[2J\n.png", r"\udcff.png"]
    table = rows("out.csv")
    assert [row["path"] for row in table[:14:7]] == ["'=cmd().png", "'@a;=b.png"]
    assert {row["label"] for row in table} == {*LABELS, "'=1+1"} - {"=1+1"}
    assert [line["path"] for line in objects(run("predict", "small", *names, "--json")[1])] == names


def test_evaluate_reports_each_class(run, model):
    score = model.evaluate("photos")
    status, out, err = run("evaluate", "small", "photos", "--json")
    (found,) = objects(out)
    assert (status, err) == (0, "")
    assert all(found[key] == getattr(score, key) for key in ("count", "top1", "top5", "loss"))
    counts = {row["label"]: row["count"] for row in found["per_class"]}
    assert counts == {"cat": 2, "dog": 1, "owl": 1}
    assert f"Top-1 {score.top1:.2%}" in run("evaluate", "small", "photos")[1]


def test_export_never_replaces_the_model_itself(run, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("mine").touch()
    for model, out in [("mine", "~/mine"), ("~/mine", "./mine")]:
        assert "the model itself" in run("export", model, "--format=stablehlo", f"--out={out}")[0]


def test_embed_writes_features_with_their_paths(run, model):
    expected, paths = model.embed("photos"), [f"photos/{name}" for name in NAMES]
    for name in ("out.npz", "out.csv"):
        assert run("embed", "small", "photos", "--out", name)[0] == 0
    stored, table = np.load("out.npz"), [list(row.values()) for row in rows("out.csv")]
    np.testing.assert_array_equal(stored["features"], expected)
    np.testing.assert_array_equal(np.float32([row[1:] for row in table]), expected)
    assert stored["paths"].tolist() == [row[0] for row in table] == paths and stored["version"] == 1


@pytest.mark.parametrize(
    "command",
    [("embed", "--out", "a.npz"), ("embed", "--out", "a.csv"), ("predict", "--csv", "a.csv")],
)
def test_a_mistyped_input_leaves_earlier_results_alone(run, command):
    name, option, file = command
    assert run(name, "small", "photos", option, file)[0] == 0
    earlier = Path(file).read_bytes()
    status, _, err = run(name, "small", "fotos", option, file)
    assert status and "fotos: No such file" in err and Path(file).read_bytes() == earlier


def test_int8_calibrates_on_the_given_images_and_never_on_the_inputs(run, model):
    def top(*arguments):
        _, out, _ = run("predict", "small", *arguments, "--json", "--precision", "int8")
        return [line["predictions"][0]["probability"] for line in objects(out)]

    exact = [row[0].probability for row in model.predict("photos")]
    for options in [(), ("--calibration", "photos/cat")]:
        assert top("photos", *options) == pytest.approx(exact, abs=0.03)
        assert top("photos/owl", *options) == top("photos", *options)[-1:]
    assert top("photos") != top("photos", "--calibration", "photos/cat")
    int8 = ["predict", "small", "--json", "--precision", "int8", "--calibration"]
    status, _, err = run(*int8, "missing", "photos")
    assert "None of the calibration images" in status and "missing: No such file" in err

    Path("photos/bad.png").touch()
    for images, count in [("photos", 4), ("photos/dog", 1)]:
        status, out, err = run(*int8, "photos", images)
        assert (status, len(objects(out)), err.count("bad.png")) == (1, count, 1)


def test_a_closed_pipe_does_not_cost_the_table(run):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe):
        status, _, err = run("predict", "small", "photos", "--csv", "out.csv", "--top", "1")
    assert (status, err, len(rows("out.csv"))) == (0, "", 4)


def test_explain_draws_a_row_a_photo_but_never_over_a_photo(run, monkeypatch):
    for _ in range(2):  # it may replace its own picture
        assert run("predict", "small", "photos", "--explain", "why.png")[0] == 0
    assert Image.open("why.png").size == (810, 4 * 252)
    before = Path("photos/cat/2.png").read_bytes()
    assert "not overwrite" in run("predict", "small", "--explain", "photos/cat/2.png", "photos")[0]
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert "not overwrite" in run("predict", "small", "--explain=~/photos/cat/2.png", "photos")[0]
    assert "end its name" in run("predict", "small", "--csv", "photos/cat/2.png", "photos")[0]
    assert Path("photos/cat/2.png").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "small", "empty"], "no images in the folder empty"),
        (["predict", "small", "photos", "--crops", "3"], "1, 10 or 144"),
        (["predict", "small", *["photos"] * 13, "--explain", "a.png"], "at most 48"),
        (["predict", "small", "photos", "--explain", "a.png", "--class", "cow"], "nearest labels"),
        (["predict", "small", "photos", "--layer", "conv1"], "Add --explain"),
        (["evaluate", "small", "digits"], "no single class called '0'"),
        (["evaluate", "small", "fotos"], "not a folder"),
        (["embed", "small", "photos", "--out", "a.txt"], ".npz or .csv"),
    ],
)
def test_a_mistake_gets_one_message(run, arguments, message):
    Path("empty").mkdir()
    status, out, _ = run(*arguments)
    assert message in status and out == ""
