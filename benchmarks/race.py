"""Runs contenders in separate processes that take turns, after checking that they agree."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flax_inception.compiler.cpu.process import MALLOC

WORKER = Path(__file__).with_name("contenders.py")
# The largest difference from the first contender, as a share of its largest output.
AGREEMENT = {"float32": 1e-3, "bfloat16": 0.05, "int8": 0.15}
ENVIRONMENT = {
    **{variable: str(value) for variable, (_, value) in MALLOC.items()},  # the peers gain by it too
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the contenders share one GPU
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
}


class Contender(NamedTuple):
    library: str
    work: str  # "train" or "infer"
    precision: str
    mode: str = ""
    jax: str = ""  # the version, where ours runs on several
    python: str = sys.executable

    def __str__(self):
        return " ".join(filter(None, [self.library, self.jax, self.mode, self.precision]))


class Result(NamedTuple):
    rates: list[float]  # images a second, in each round
    first: float  # seconds from the start of the process to its first result
    first_memory: int  # the process's peak until then, in bytes
    memory: int  # and its peak from then on

    @property
    def rate(self):
        return statistics.median(self.rates)


class Worker:
    """A process of `contenders.py`, which keeps what it compiles in `cache`."""

    def __init__(self, request, cache, python=sys.executable):
        caches = {"JAX_COMPILATION_CACHE_DIR": cache / "jax", "TORCHINDUCTOR_CACHE_DIR": cache}
        caches["XDG_CACHE_HOME"] = cache  # our kernels
        cache.mkdir(parents=True, exist_ok=True)
        self.log, start = cache / "log.txt", time.perf_counter()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, WORKER, json.dumps(request, default=str)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | ENVIRONMENT | caches,
                text=True,
            )
        self.first_reply = self.read()
        self.first = time.perf_counter() - start

    def read(self):
        if not (line := self.process.stdout.readline()):
            sys.exit(f"A contender failed:\n{self.log.read_text()[-3000:]}")
        return json.loads(line)

    def time(self, seconds):
        print(seconds, file=self.process.stdin, flush=True)
        return self.read()

    def close(self):
        self.process.communicate()
        return self


def start(contender, folder, images):
    cache = folder / f"{contender.work} {contender} {images}".replace(" ", "-")
    return Worker(["serve", folder, images, *contender[:4]], cache, contender.python)


def race(contenders, folder, images, rounds, seconds):
    """Each contender's result. The first round only warms up."""
    workers = {}
    for contender in contenders:
        print(f"starting {contender}", file=sys.stderr)
        workers[contender] = start(contender, folder, images)
    outputs = {c: np.array(worker.first_reply["output"]) for c, worker in workers.items()}
    reference = outputs[contenders[0]]
    for contender, output in outputs.items():
        error = abs(output - reference).max() / abs(reference).max()
        if not error <= AGREEMENT[contender.precision]:
            sys.exit(f"{contender} differs from {contenders[0]} by {error:.1e}.")

    # In a new order each round, since the memory that one frees changes the next one's page faults.
    orders = (random.Random(seed).sample(contenders, len(contenders)) for seed in range(1 + rounds))
    turns = [{c: workers[c].time(seconds) for c in order} for order in orders][1:]
    return {
        c: Result(
            [turn[c]["rate"] for turn in turns],
            worker.close().first,
            worker.first_reply["memory"],
            turns[-1][c]["memory"],
        )
        for c, worker in workers.items()
    }
