"""The host's own time for a train step, in one process and in two on loopback.

python benchmarks/host_time.py

The network has as many variables as Inception-v3 but almost no arithmetic, and a call may run no
steps at all. What is left is what an accelerator would wait for.
"""

import socket
import statistics
import subprocess
import sys
import time

import flax.linen as nn
import jax
import numpy as np

import flax_inception as fi
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.training import hosts
from flax_inception.training.recipes import RECIPES
from flax_inception.training.replicas import Replicas
from flax_inception.training.step import Learner

DEVICES, SHARE, VARIABLES = 2, 32, 486


class ManyVariables(nn.Module):
    @nn.compact
    def __call__(self, x):
        for number in range(VARIABLES):
            self.param(f"unused{number}", nn.initializers.zeros, (2,))
        return nn.Dense(10)(x[:, 0, 0])


def milliseconds(function):
    times = []
    for _ in range(11):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure():
    recipe = RECIPES["inception_v3"].override(batch_size=SHARE * jax.device_count())
    learner = Learner(ManyVariables(), recipe, Preprocessing(299), examples=1_281_167)
    replicas = Replicas(learner)
    state = replicas.replicate(learner.first_state(learner.initialise(0), 0))
    nothing = replicas.stage([])

    def call():
        nonlocal state
        state, metrics = replicas.train(state, nothing)
        replicas.fetch(metrics)
        hosts.largest(0, 0)

    batch = np.ones((DEVICES * SHARE, 299, 299, 3), np.uint8), np.ones(DEVICES * SHARE, np.int32)
    steps = replicas.capacity
    between = milliseconds(call)
    staging = milliseconds(lambda: jax.block_until_ready(replicas.stage([batch] * steps)))
    if hosts.is_first():
        print(
            f"| {jax.process_count()} | {between:.2f} ms | {steps} | {between / steps:.2f} ms "
            f"| {1000 * staging / steps / len(batch[0]):.0f} µs |"
        )


def main():
    print("| Processes | Between calls | Steps a call | A step | Staging an image, overlapped |")
    print("|---|---|---|---|---|", flush=True)
    for processes in (1, 2):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [sys.executable, __file__, address, str(processes)]
        for process in [subprocess.Popen([*command, str(i)]) for i in range(processes)]:
            process.wait()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        fi.setup(DEVICES)
        hosts.join(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
        measure()
