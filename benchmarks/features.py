"""Seconds that each feature takes, from the command line and from Python.

    python benchmarks/features.py [TAG] [--groups commands functions inspecting fine_tuning]

Each job runs twice. Each group has its own compile cache, which starts empty.
 Folders are made of seeded noise, at two sizes, to show whether ten times the input costs
ten times the time.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

COMMAND = Path(sys.executable).with_name("flax-inception")
CLASSES = 10


def report(name, job):
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    print(f"| {name} | {seconds[0]:.2f} | {seconds[1]:.2f} |", flush=True)


def call(*words):
    finished = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)


def photos(folder, count, size):
    """Class folders of one JPEG, which is smooth enough to compress as a photo does.

    A number after its end keeps each file from being a copy of another.
    """
    noise = np.random.default_rng(0).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    Image.fromarray(noise).resize(size).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    for number in range(count):
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg.getvalue() + b"%d" % number)
    return folder


def commands(tag, scratch):
    command = partial(partial, call, COMMAND)
    yield "`import flax_inception`", partial(call, sys.executable, "-c", "import flax_inception")
    yield "`--help`", command("--help")
    yield "`summary`", command("summary", tag.split(".")[0])
    yield "`predict`, one photo", command("predict", tag, photos(scratch / "one", 1, (500, 375)))
    yield "`compare`", command("compare", tag)
    for kind in "safetensors", "stablehlo", *["onnx"] * bool(find_spec("jax2onnx")):
        out = scratch / f"exported.{kind}"
        yield f"`export`, {kind}", command("export", tag, "--format", kind, "--out", out)
    folder, tuned = (
        photos(scratch / "some", 160, (500, 375)),
        [scratch / "tuned", scratch / "again"],
    )
    yield "`predict`, 160 photos", command("predict", tag, folder)
    yield "the same with `--crops 10`", command("predict", tag, folder, "--crops", 10)
    yield "the same as an ensemble of two", command("predict", tag, folder, "--ensemble", tag)
    yield "`embed`, 160 photos", command("embed", tag, folder, "--out", scratch / "features.npz")
    explain = "--explain", scratch / "explained.png"
    yield "`predict --explain`, one photo", command("predict", tag, scratch / "one", *explain)
    tune = "train", "--weights", tag, "--data", folder, "--freeze", "--epochs", 1, "--out"
    fresh = map(partial(call, COMMAND, *tune), tuned)  # or the second would only resume
    yield "`train --freeze`, an epoch of 160 photos", partial(next, fresh)
    yield "`evaluate`, 160 photos", command("evaluate", tuned[0], folder, "--all")
    for count in 16, 160:
        folder = photos(scratch / f"large{count}", count, (4000, 3000))
        yield f"`predict`, {count} photos of 12 megapixels", command("predict", tag, folder)
    for count in 10_000, 100_000:
        folder = photos(scratch / f"small{count}", count, (64, 48))
        runs = [scratch / f"run{count}-{turn}" for turn in range(2)]
        train = "train", "--model", "lenet", "--data", folder, "--epochs", 1, "--out"
        fresh = map(partial(call, COMMAND, *train), runs)
        yield f"`train`, LeNet, an epoch of {count:,} files", partial(next, fresh)
        yield f"`predict`, LeNet, {count:,} files", command("predict", runs[0], folder, "--json")


def functions(tag, scratch):
    import jax
    import optax

    import flax_inception as fi
    from flax_inception.training.stored_state import to_stored
    from flax_inception.weights import checkpoints, storage

    fi.setup()
    model, file = fi.load(tag), scratch / "model.safetensors"
    yield "`fi.load`, a tag", partial(fi.load, tag)
    yield "`model.save`", partial(model.save, file)
    yield "`fi.load`, a file", partial(fi.load, file)
    yield "`fi.to_torch`", partial(fi.to_torch, model)
    yield "`fi.from_torch`", partial(fi.from_torch, fi.to_torch(model))
    yield "`fi.count`", partial(fi.count, model.module, model.preprocessing.shape)
    yield "`model.predict`, one photo", partial(model.predict, scratch / "one")

    state = fi.TrainState.create(model.module, model.variables, optax.adamw(1e-3))
    variables, state = jax.device_get((model.variables, state))
    folder, steps = storage.locate(scratch / "run"), iter([1, 2])

    def save():
        writer = checkpoints.CheckpointWriter(folder)
        writer.save(next(steps), variables, to_stored(state), None)
        writer.close()

    yield "saving a checkpoint", save
    yield "restoring one", partial(checkpoints.read_checkpoint, folder, 2, "state")


def inspecting(tag, scratch):
    import flax_inception as fi

    fi.setup()
    picture, model = scratch / "picture.png", fi.load(tag)
    yield "`summary --diagram`", partial(call, COMMAND, "summary", tag, "--diagram", picture)
    yield "`fi.diagram`", partial(fi.diagram, model, path=picture)
    yield "`fi.load`, a new head and one channel", partial(fi.load, tag, num_classes=5, channels=1)
    for count in 1, 32:
        folder = photos(scratch / f"inspected{count}", count, (500, 375))
        name = list(model.layers)[len(model.layers) // 2]
        yield f"`model.features`, {count} photos", partial(model.features, folder, [name])
        yield f"`fi.grad_cam`, {count} photos", partial(fi.grad_cam, model, folder)
    explain = "predict", tag, scratch / "inspected1", "--explain", scratch / "explained.png"
    yield "`predict --explain`, one photo", partial(call, COMMAND, *explain)


def fine_tuning(tag, scratch):
    import flax_inception as fi

    def anew(*words):
        return lambda: call(COMMAND, "train", *words, "--out", tempfile.mkdtemp(dir=scratch))

    folder, table = photos(scratch / "labelled", 160, (500, 375)), scratch / "labels.csv"
    rows = (f"{path.relative_to(scratch)},{path.parent.name}\n" for path in folder.glob("*/*"))
    table.write_text("image,label\n" + "".join(rows))
    tune = "--weights", tag, "--data", table
    yield "`train --weights`, 160 photos in a CSV file", anew(*tune)
    later = "--train-from", "Mixed_7a", "--epochs", 1
    yield "the same with `--train-from`, for an epoch", anew(*tune, *later)
    for count in 5_000, 50_000:
        random = np.random.default_rng(0)
        data = random.integers(0, 256, (count, 32, 32), np.uint8), random.integers(0, 10, count)
        train = partial(fi.train, "lenet", data, epochs=1, quiet=True)
        job = lambda train=train: train(out=tempfile.mkdtemp(dir=scratch))  # noqa: E731
        yield f"`fi.train`, LeNet, an epoch of {count:,} arrays", job


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tag", nargs="?", default="inception_v3.tv_in1k")
    groups = {each.__name__: each for each in (commands, functions, inspecting, fine_tuning)}
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    arguments = parser.parse_args()
    print("| job | first | again |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for jobs in map(groups.get, arguments.groups):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(scratch, jobs.__name__))
            for name, job in jobs(arguments.tag, Path(scratch)):
                report(name, job)
