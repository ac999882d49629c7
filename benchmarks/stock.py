"""`fi.accelerate` on networks of Flax's own layers: inference against plain `jax.jit`, and training
against PyTorch.

python benchmarks/stock.py [NETWORK...] [--batch N] [--precision P] [--works infer train]
"""

import argparse
import statistics
import time
from functools import partial

import jax
import numpy as np
import optax
from contenders import RATE, our_training
from stock_networks import CLASSES, NETWORKS

import flax_inception as fi

PREPROCESSING = fi.Preprocessing(224, mean=(0.5,) * 3, std=(0.5,) * 3)


def inference(net, variables, pixels):
    images = jax.device_put(PREPROCESSING.normalise(pixels))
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


def training(net, variables, pixels):
    images, labels = PREPROCESSING.normalise(pixels), np.arange(len(pixels))
    model = fi.Model(net, variables, PREPROCESSING, tuple(map(str, range(CLASSES))))
    state = fi.TrainState.create(net, variables, optax.sgd(RATE, 0.9))
    step = jax.jit(fi.train_step, donate_argnums=0)
    batch = jax.device_put((images.astype(net.dtype), labels))

    def own_loop():
        nonlocal state
        state, metrics = step(state, batch)
        return metrics

    return {
        "PyTorch, channels-last": pytorch_step(net.in_pytorch(), images, labels, net.dtype),
        "fi.train": our_training(model, {"pixels": pixels, "labels": labels}, net.dtype, True),
        "jax.jit(fi.train_step)": own_loop,
    }


def pytorch_step(net, images, labels, precision):
    import torch

    net = net.to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(net.parameters(), RATE, 0.9, fused=True)
    images, labels = torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)

    def step():
        sgd.zero_grad()
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        sgd.step()

    return step


def median_seconds(functions, rounds):
    """They take turns, each of which opens with an untimed call, as in `speed.py`."""
    seconds = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            jax.block_until_ready(function())
            start = time.perf_counter()
            jax.block_until_ready(function())
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def main():
    works = {"infer": inference, "train": training}
    parser = argparse.ArgumentParser(description=" ".join(__doc__.splitlines()[:2]))
    parser.add_argument("networks", nargs="*", default=NETWORKS, help=", ".join(NETWORKS))
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    arguments = parser.parse_args()
    fi.setup()
    shape = arguments.batch, *PREPROCESSING.shape
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    print("| network | work | function | images/s | times the first |\n|---|---|---|--:|--:|")
    for network in arguments.networks:
        net = NETWORKS[network].clone(dtype=arguments.precision)
        variables = jax.jit(net.init)(jax.random.key(0), PREPROCESSING.normalise(pixels[:1]))
        for work in arguments.works:
            seconds = median_seconds(works[work](net, variables, pixels), arguments.rounds)
            first = next(iter(seconds.values()))
            for name, each in seconds.items():
                rate = arguments.batch / each
                print(f"| {network} | {work} | {name} | {rate:.1f} | {first / each:.2f} |")


if __name__ == "__main__":
    main()
