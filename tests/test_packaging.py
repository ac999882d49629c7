"""The package as pip installs it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in found}


def test_the_wheel_holds_every_file_and_the_command(tmp_path):
    pytest.importorskip("pip")
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert files(tmp_path / "flax_inception") == files(ROOT / "flax_inception")
    command = [tmp_path / "bin" / "flax-inception", "summary", "lenet"]
    table = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": tmp_path}, text=True)
    assert "61,706" in table
