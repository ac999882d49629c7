"""A network that compiles in a moment, and has every layer that makes training subtle.

`python -m tests.training.toys ARGUMENTS` is the command line, with `toy` among its models.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from flax_inception import cli, layers, models
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.training.data_parallel import DataParallel, fetch
from flax_inception.training.plan import Plan
from flax_inception.training.recipes import Recipe

GREY = Preprocessing(8, crop_fraction=1.0, mean=(0.5,), std=(0.5,))


class Side(layers.Auxiliary):
    classes: int

    def layers(self):
        yield layers.Dropout(0.3)
        yield layers.Dense(self.classes, name="fc")


class Toy(layers.Network):
    num_classes: int = 10
    dropout: float = 0.1
    aux_heads: bool = False

    def layers(self):
        yield layers.Conv(8, 3, norm=layers.BatchNorm(), name="conv1")
        yield layers.MaxPool(2, 2, name="pool")
        if self.aux_heads:
            yield Side(self.num_classes, name="aux")
        yield layers.Conv(16, 1, norm=layers.BatchNorm(), name="conv2")
        yield layers.Dropout(self.dropout)


def random_batches(count, size=8):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (count, size, *GREY.shape), np.uint8)
    return list(zip(images, random.integers(0, 10, (count, size), np.int32), strict=True))


def write_pictures(folder, classes=("dark", "light"), each=10, seed=0):
    random = np.random.default_rng(seed)
    for shade, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = random.integers(150 * (shade % 2), 150 * (shade % 2) + 100, (12, 10), np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def started(module, devices, **settings):
    """`module` on so many devices under a short recipe, and its first state on the host."""
    recipe = Recipe(batch_size=8, steps=8, optimiser="sgd", learning_rate=0.05).override(**settings)
    splits = SimpleNamespace(dataset=SimpleNamespace(train=range(64)))
    plan = Plan(module, recipe, splits, GREY, None, recipe.batch_size)
    return DataParallel(recipe, GREY, devices), fetch(plan.create_state(plan.initialise(0)))


def trained(parallel, state, batches):
    """The state after the batches, and each step's loss."""
    state, losses = parallel.replicate(state), []
    for batch in batches:
        state, metrics, _ = parallel.train_step(state, parallel.shard(batch))
        losses.append(fetch(metrics["loss"]))
    return fetch(state), np.array(losses)


def metrics_of(folder, key="loss"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [(record["step"], record[key]) for record in map(json.loads, lines) if key in record]


def launch(*arguments):
    command = [sys.executable, "-m", "tests.training.toys", "train", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)


def wait_until(condition, *processes):
    deadline = time.monotonic() + 600
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_logged(folder, steps):
    file = Path(folder) / "metrics.jsonl"
    return file.exists() and file.read_bytes().count(b"\n") >= steps


if __name__ == "__main__":
    models.ARCHITECTURES["toy"] = models.Architecture(Toy)
    cli.main()
