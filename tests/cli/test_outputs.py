"""A command replaces its own earlier output and nothing else, whatever the names in it."""

import io
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from flax_inception import cli
from flax_inception.compiler import platforms
from flax_inception.inference import load as load_file
from flax_inception.reports import explanation, summary
from flax_inception.reports.figures import ACCENT
from tests.data.pictures import fill
from tests.inference.small_models import LABELS, small_model

ODD = os.fsdecode(b"caf\xe9")
WRITERS = [
    ("predict small photos --csv", ".csv"),
    ("embed small photos --out", ".csv"),
    ("embed small photos --out", ".npz"),
    ("export small --format stablehlo --out", ".bin"),
    ("predict small photos --explain", ".svg"),
    ("summary lenet --plot", ".pdf"),
]


@pytest.fixture(scope="module")
def model():
    return replace(small_model(), labels=("ā", ODD, *LABELS[2:]))


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    fill(tmp_path / "photos", [f"{ODD}.png"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platforms, "setup", lambda: None)
    monkeypatch.setattr(load_file, "load", lambda *_, **__: model)

    def command(line):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
        with pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        sys.stdout.flush()
        return stop.value.code, sys.stdout.buffer.getvalue().decode()

    return command


def write_users_file(path):
    if path.suffix == ".npz":
        np.savez(path, features=np.ones(3), paths=["a"])
    elif path.suffix in (".svg", ".pdf"):
        Figure(figsize=(9 if path.suffix == ".svg" else 12, 2)).savefig(path)
    else:
        path.write_text('"path","label"\n"a.png","cat"\n')
    return path.read_bytes()


@pytest.mark.parametrize(("command", "suffix"), WRITERS)
def test_only_an_earlier_output_is_replaced(run, command, suffix):
    for _ in range(2):
        assert run(f"{command} {ODD}{suffix}")[0] == 0
    before = write_users_file(mine := Path(f"mine{suffix}"))
    status, out = run(f"{command} {mine}")
    assert f"Will not overwrite {mine}" in status and out == "" and mine.read_bytes() == before
    assert not list(Path().glob(".draft-*"))


def test_one_kind_of_table_does_not_replace_the_other(run):
    assert run("embed small photos --out a.csv")[0] == 0
    assert "Will not overwrite" in run("predict small photos --csv a.csv")[0]


def test_a_users_json_beside_an_export_is_kept(run):
    Path("model.json").write_text('{"version": 1}')
    assert "overwrite model.json" in run("export small --format stablehlo --out model")[0]
    assert not Path("model").exists()


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_figure_is_known_by_its_width_and_accent_without_a_signature(suffix, tmp_path):
    kinds, path = (explanation.FIGURE, summary.FIGURE), tmp_path / f"figure{suffix}"
    for colour, known in [(ACCENT, [False, True]), ("orange", [False, False])]:
        figure = Figure(figsize=(12, 2))
        figure.subplots().barh(0, 1, color=colour)
        figure.savefig(path, dpi=110)
        assert [kind.recognises(path) for kind in kinds] == known


def test_names_that_the_encoding_lacks_are_escaped(run, model):
    status, out = run("predict small photos --top 7")
    assert status == 0 and r"\u0101" in out and r"caf\udce9.png" in out
    assert run("export small --format stablehlo --out model")[0] == 0
    assert tuple(json.loads(Path("model.json").read_text("utf-8"))["labels"]) == model.labels
