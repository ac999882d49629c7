"""The loops in `docs/own_loop.md`, as they are printed, on a network that compiles quickly."""

import re
from pathlib import Path

import chex
import jax
import numpy as np

import flax_inception as fi
from tests.training.toys import Toy

PAGE = Path(__file__).parents[2] / "docs" / "own_loop.md"


def test_both_loops_learn_the_digits_alike(monkeypatch, capsys):
    start, *loops = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    create = fi.create
    monkeypatch.setattr(fi, "create", lambda *name, **options: create(*name, **options) and Toy())
    names, losses = {}, []
    exec(start, names)
    for loop in loops:
        exec(loop, names)
        losses.append(np.float64(capsys.readouterr().out.split()[1::2]))
        assert np.mean(names["logits"].argmax(1) == names["labels"][:8]) > 0.7
        chex.assert_tree_all_finite(names["state"].variables)
    assert len(losses) == 2 and jax.device_count() == 4
    np.testing.assert_allclose(*losses, atol=2e-3)
    assert losses[0][-1] < losses[0][0] / 4
