"""What goes wrong around a run, and must not cost its work."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest
from etils import epath
from PIL import Image

from flax_inception import cli
from flax_inception.errors import UserError
from flax_inception.training import dispatch, inputs
from flax_inception.training.job import train
from flax_inception.weights import checkpoints
from tests.training.toys import has_logged, metrics_of, wait_until, write_pictures


@pytest.fixture
def data(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_pictures(tmp_path / "data" / split, each=4, seed=seed)
    return tmp_path / "data"


def test_bad_files_are_named_counted_and_left_out(data, tmp_path, capsys):
    for file in data.glob("*/dark/0.png"):
        file.write_bytes(b"")
    options = f"--model toy --data {data} --out {tmp_path / 'run'} --image-size 8 --steps 2"
    with pytest.raises(SystemExit, match=r"^1$"):
        cli.main(["train", *options.split()])
    said = capsys.readouterr()
    assert "on 7 held-out images" in said.out
    assert said.err.count("0.png") == 2 and "left out: 2" in said.err


def test_a_thin_mistake_gets_its_picture(data, tmp_path):
    for name in ("dark", "light"):  # alike, so one of them is a mistake
        Image.new("L", (600, 1)).save(data / "val" / name / "thin.png")
    train("toy", data, tmp_path / "run", image_size=8, steps=2)
    assert "thin.png" in (tmp_path / "run" / "report.html").read_text()


def test_a_failed_evaluation_keeps_the_weights(data, tmp_path):
    for file in data.glob("val/*/*.png"):
        file.write_bytes(b"")
    with pytest.raises(UserError, match="None of the held-out images"):
        train("toy", data, tmp_path / "run", image_size=8, steps=2)
    assert checkpoints.newest_step(epath.Path(tmp_path / "run")) == 2


def test_a_run_saves_when_the_reader_of_its_progress_has_gone(launch, tmp_path):
    process = launch("--model", "toy", "--out", tmp_path, "--steps", 10**6, "--log-every", 1)
    process.stderr.close()
    wait_until(lambda: has_logged(tmp_path, 5), process)
    process.send_signal(signal.SIGTERM)
    assert process.wait(120) == 143
    assert checkpoints.newest_step(epath.Path(tmp_path)) == metrics_of(tmp_path)[-1][0]


def test_the_logged_rate_is_the_loaders_when_that_is_the_limit(tmp_path, monkeypatch):
    now, noted = [0.0], inputs.Inputs._noted

    def slowly(self, batch):
        now[0] += 1
        return noted(self, batch)

    monkeypatch.setattr(inputs.Inputs, "_noted", slowly)
    monkeypatch.setattr(dispatch, "time", SimpleNamespace(monotonic=lambda: now[0]))
    train("toy", "digits", tmp_path, steps=160, batch_size=8, evaluate_every=160)
    rates = [rate for _, rate in metrics_of(tmp_path, "images_per_second")]
    assert np.median(rates) == pytest.approx(8, rel=0.1)
