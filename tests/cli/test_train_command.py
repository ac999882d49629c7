"""The main job, as a newcomer runs it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from flax_inception import cli


def test_train_py_learns_the_digits_and_its_suggestion_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = Path(__file__).parents[2] / "train.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.search(r"images/s .* left", done.stderr)
    said = dict(re.split(": +", line, maxsplit=1) for line in done.stdout.splitlines())
    accuracy = said["Accuracy"].split()[0]
    assert float(accuracy.removesuffix("%")) >= 97
    assert said["Run"] == "runs/googlenet_bn-digits" and Path(said["Report"]).is_file()

    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(shlex.split(said["Try next"])[1:])
    assert accuracy in capsys.readouterr().out
