"""`fi.accelerate` on a ResNet-18 of Flax's own layers, against plain `jax.jit`.

python benchmarks/stock.py [BATCH...]
"""

import statistics
import sys
import time
from functools import partial

import flax.linen as nn
import jax
import numpy as np

import flax_inception as fi

ROUNDS = 15


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x):
        def unit(x, features, size, stride=1):
            x = nn.Conv(features, (size, size), stride, size // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for features in 64, 64, 128, 128, 256, 256, 512, 512:
            stride = features // x.shape[3]
            y = unit(nn.relu(unit(x, features, 3, stride)), features, 3)
            x = nn.relu(y + (x if stride == 1 else unit(x, features, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


def main():
    net = ResNet18()
    variables = jax.jit(net.init)(jax.random.key(0), np.zeros((1, 224, 224, 3), np.float32))
    functions = {
        "jax.jit": partial(jax.jit(net.apply), variables),
        "weights as arguments": partial(jax.jit(fi.accelerate(net.apply)), variables),
        "weights closed over": jax.jit(fi.accelerate(partial(net.apply, variables))),
    }
    print("| batch | function | images/s | times jax.jit | first call |\n|--:|---|--:|--:|--:|")
    for batch in map(int, sys.argv[1:] or [16]):
        images = jax.random.normal(jax.random.key(1), (batch, 224, 224, 3))
        seconds, logits = {name: [] for name in functions}, {}
        for _ in range(1 + ROUNDS):
            for name, function in functions.items():
                start = time.perf_counter()
                logits[name] = np.asarray(function(images))
                seconds[name].append(time.perf_counter() - start)
        expected, plain = logits["jax.jit"], statistics.median(seconds["jax.jit"][1:])
        for name, (first, *rest) in seconds.items():
            np.testing.assert_allclose(logits[name], expected, atol=1e-4 * abs(expected).max())
            usual = statistics.median(rest)
            print(
                f"| {batch} | {name} | {batch / usual:.1f} | {plain / usual:.2f} | {first:.1f} s |"
            )


if __name__ == "__main__":
    main()
