"""The host's own time for a train step, in one process and in two on loopback.

python benchmarks/host_time.py

The state has as many arrays as Inception-v3's under its recipe, and the step almost no arithmetic.
Devices wait for the host only if their step is shorter than its dispatch and its batch's sharding.
"""

import socket
import subprocess
import sys
import time

import flax.linen as nn
import jax
import numpy as np

import flax_inception as fi
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.training import hosts
from flax_inception.training.data_parallel import DataParallel
from flax_inception.training.optimisers import optimiser
from flax_inception.training.recipes import RECIPES

DEVICES, SHARE, PARAMETERS, STATISTICS = 2, 32, 292, 192


class ManyVariables(nn.Module):
    @nn.compact
    def __call__(self, x):
        for number in range(PARAMETERS - 2):
            self.param(f"unused{number}", nn.initializers.zeros, (2,))
        for number in range(STATISTICS):
            self.variable("batch_stats", f"running{number}", np.zeros, 2, np.float32)
        return nn.Dense(10)(x[:, 0, 0])


def measure():
    recipe = RECIPES["inception_v3"].override(batch_size=SHARE * jax.device_count())
    module, parallel = ManyVariables(), DataParallel(recipe, Preprocessing(299))
    variables = module.init(jax.random.key(0), np.zeros((1, 1, 1, 3), np.float32))
    state = fi.TrainState.create(module, variables, optimiser(recipe, 1_281_167), ema_decay=0.9999)
    state = parallel.replicate(state)
    batch = np.ones((DEVICES * SHARE, 299, 299, 3), np.uint8), np.ones(DEVICES * SHARE, np.int32)
    times = []
    for _ in range(31):
        start = time.thread_time()  # this thread's alone: a CPU's devices are other threads
        sharded = parallel.shard(batch)
        middle = time.thread_time()
        state, *results = parallel.train_step(state, sharded)
        jax.device_get(results)
        times.append((middle - start, time.thread_time() - middle))
    sharding, step = np.median(times, axis=0)
    if hosts.is_first():
        print(
            f"| {jax.process_count()} | {len(jax.tree.leaves(state)):,} | {1e3 * step:.1f} ms "
            f"| {1e6 * sharding / len(batch[0]):.0f} µs |"
        )


def main():
    print("| Processes | Arrays in the state | A step | Sharding an image |")
    print("|---|---|---|---|", flush=True)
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
