"""`fi.accelerate` on a ResNet-18 of Flax's own layers: inference against plain `jax.jit`, and
training against torchvision's.

python benchmarks/stock.py [--batch N] [--precision P] [--works infer train]
"""

import argparse
import statistics
import time
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import flax_inception as fi

RATE = 1e-4


class ResNet18(nn.Module):
    dtype: Any = np.float32

    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, features, size, stride=1):
            conv = nn.Conv(
                features, (size, size), stride, size // 2, use_bias=False, dtype=self.dtype
            )
            return nn.BatchNorm(not train, dtype=self.dtype)(conv(x))

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for features in 64, 64, 128, 128, 256, 256, 512, 512:
            stride = features // x.shape[3]
            y = unit(nn.relu(unit(x, features, 3, stride)), features, 3)
            x = nn.relu(y + (x if stride == 1 else unit(x, features, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


def inference(net, variables, images):
    functions = {
        "jax.jit": partial(jax.jit(net.apply), variables, images),
        "weights as arguments": partial(jax.jit(fi.accelerate(net.apply)), variables, images),
        "weights closed over": partial(
            jax.jit(fi.accelerate(partial(net.apply, variables))), images
        ),
    }
    expected, *others = (np.asarray(function()) for function in functions.values())
    for logits in others if net.dtype == "float32" else ():
        np.testing.assert_allclose(logits, expected, atol=1e-4 * abs(expected).max())
    return functions


def training(net, variables, images):
    labels, sgd = np.arange(len(images)), optax.sgd(RATE, 0.9)

    def loss(params, statistics, images):
        apply = partial(fi.accelerate(net.apply), train=True, mutable="batch_stats")
        logits, statistics = apply({"params": params, **statistics}, images)
        return fi.classification_loss(logits, labels), statistics

    def own_step(state, images):
        params, statistics, momentum = state
        grads, statistics = jax.grad(loss, has_aux=True)(params, statistics, images)
        updates, momentum = sgd.update(grads, momentum)
        return (optax.apply_updates(params, updates), statistics, momentum), 0

    def stepping(step, state, batch):
        step, states = jax.jit(step, donate_argnums=0), [jax.tree.map(jax.numpy.copy, state)]
        return lambda: states.append(jax.block_until_ready(step(states.pop(), batch))[0])

    params, statistics = variables["params"], {"batch_stats": variables["batch_stats"]}
    state = fi.TrainState.create(net, variables, sgd)
    return {
        "PyTorch, channels-last": pytorch_step(np.array(images), labels, net.dtype),
        "fi.train_step": stepping(fi.train_step, state, (images.astype(net.dtype), labels)),
        "a step of one's own": stepping(own_step, (params, statistics, sgd.init(params)), images),
    }


def pytorch_step(images, labels, precision):
    import torch
    import torchvision

    net = torchvision.models.resnet18().to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(net.parameters(), RATE, 0.9, fused=True)
    images, labels = torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)

    def step():
        sgd.zero_grad()
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        sgd.step()

    return step


def main():
    works = {"infer": inference, "train": training}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    arguments = parser.parse_args()
    fi.setup()
    net = ResNet18(arguments.precision)
    images = jax.random.normal(jax.random.key(1), (arguments.batch, 224, 224, 3))
    variables = jax.jit(net.init)(jax.random.key(0), images[:1])
    print("| work | function | images/s | times the first |\n|---|---|--:|--:|")
    for work in arguments.works:
        functions = works[work](net, variables, images)
        seconds = {name: [] for name in functions}
        for _ in range(1 + arguments.rounds):
            for name, function in functions.items():
                start = time.perf_counter()
                jax.block_until_ready(function())
                seconds[name].append(time.perf_counter() - start)
        rates = {name: len(images) / statistics.median(each[1:]) for name, each in seconds.items()}
        for name, rate in rates.items():
            print(f"| {work} | {name} | {rate:.1f} | {rate / next(iter(rates.values())):.2f} |")


if __name__ == "__main__":
    main()
