"""How much of the compiled function's rate `predict` keeps, from files to top classes.

    python benchmarks/bulk.py inception_v3.tv_in1k FOLDER [--precision P] [--clock cpu]

Decoding shares the cores with the network on a CPU, so its own processor time is taken off. On a
busy machine use `--clock cpu`, which counts added work but cannot see a device that waits.
"""

import argparse
import statistics
import time

import jax
import numpy as np

import flax_inception as fi
from flax_inception.inference.bulk import batch_size
from flax_inception.inference.inputs import as_source
from flax_inception.runtime import cores


def seconds(work, clock):
    start = clock()
    work()
    return clock() - start


def measure(name, folder, precision="float32", clock=time.perf_counter, rounds=3):
    """Seconds an image, as medians: the compiled function, `predict`, and decoding alone."""
    model = fi.load(name)
    size = batch_size(model.preprocessing.size, crops=1)
    paths = np.resize(as_source(folder).pictures, 6 * size).tolist()
    batch = model.preprocess(paths[:size])
    run = model.compile(precision, calibration=batch)

    def compiled():
        jax.block_until_ready([run(batch) for _ in range(len(paths) // size)])

    def predict():
        model.predict(paths, precision=precision, calibration=batch)

    def decode():
        for path in paths:
            model.preprocessing.crop(path)

    model.predict(paths[:size], precision=precision, calibration=batch)  # compiles
    jobs = [(compiled, clock), (predict, clock), (decode, time.process_time)]
    times = [[seconds(*job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) / len(paths) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    arguments = parser.parse_args()
    fi.setup()
    wall = arguments.clock == "wall"
    clock = time.perf_counter if wall else time.process_time
    compiled, bulk, decoding = measure(
        arguments.model, arguments.folder, arguments.precision, clock
    )
    shared = decoding / (cores() if wall else 1) if jax.default_backend() == "cpu" else 0
    print(
        f"ms an image: compiled {1e3 * compiled:.2f}, predict {1e3 * bulk:.2f}, "
        f"of which decoding {1e3 * shared:.2f}. predict keeps {compiled / (bulk - shared):.0%}."
    )
