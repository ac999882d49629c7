"""What XLA's CUDA compiler makes of a train step for an H100, on a machine with no GPU.

It gives scratch memory, kernel counts and the bytes that those kernels touch, and no times. It
needs jax-cuda13-plugin and jax-cuda13-pjrt of JAX's version, for which `--no-deps` will do.

    JAX_PLATFORMS=cpu python benchmarks/gpu_compile.py pool block googlenet_torchvision
"""

import argparse
import math
import re
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import optax
from jax.experimental import topologies

import flax_inception as fi
from flax_inception.compiler.rewrites import REWRITES, without
from flax_inception.layers import AveragePool, Fork, GlobalAveragePool, MaxPool

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 shared_memory_per_block_optin: 232448
  cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
MODES = {"plain": fi.plain, "all": nullcontext} | {
    f"no-{name}": partial(without, name) for name in REWRITES
}
INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
NAME = re.compile(r"%[\w.-]+")
NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Blocks(fi.Network):
    """A block with a max-pool and one with an average pool, which compile in seconds."""

    def layers(self):
        conv = partial(fi.Conv, norm=fi.BatchNorm())
        yield conv(192)
        for pool in MaxPool(3, 1, 1), AveragePool(3, 1, 1):
            yield Fork(
                [conv(64)], [conv(96), conv(128, 3)], [conv(16), conv(32, 3)], [pool, conv(32)]
            )
        yield MaxPool(3, 2)
        yield GlobalAveragePool()


def pool_step(x, g):
    y, pull = jax.vjp(fi.accelerate(lambda x: nn.max_pool(x, (3, 3), padding="SAME")), x)
    return y, pull(g)


def program(name, batch):
    """A jitted function, and the shapes of its arguments."""
    if name == "pool":
        return jax.jit(pool_step), [jax.ShapeDtypeStruct((batch, 28, 28, 256), "bfloat16")] * 2
    module = Blocks() if name == "block" else fi.create(name)
    shape = (28, 28, 64) if name == "block" else (module.image_size, module.image_size, 3)
    images = jax.ShapeDtypeStruct((batch, *shape), "bfloat16")

    def start(images):
        variables = module.init(jax.random.key(0), images)
        return fi.TrainState.create(module, variables, optax.sgd(0.1, momentum=0.9))

    arguments = jax.eval_shape(start, images), (images, jax.ShapeDtypeStruct((batch,), "int32"))
    return jax.jit(fi.train_step, donate_argnums=0), arguments


def compile_for_h100(function, arguments):
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x2")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    placed = jax.tree.map(lambda x: x.update(sharding=sharding), arguments)
    return function.lower(*placed).compile({"xla_gpu_autotune_level": 0})


def arrays(types):
    """The type, shape and bytes of each array in an HLO type."""
    for dtype, bits, sizes in re.findall(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]", types):
        shape = [int(size) for size in sizes.split(",") if size]
        yield dtype, shape, math.prod(shape) * int(bits or 8) // 8


def size_of(types):
    return sum(size for *_, size in arrays(types))


def bytes_read(fusion):
    """Each parameter once, or just its slices if nothing else reads it."""
    views, shares, sizes = {}, defaultdict(dict), {}
    for name, result, operation, operands, rest in INSTRUCTION.findall(fusion):
        sizes[name] = size_of(result)
        if operation == "parameter":
            views[name] = name
        for operand in views.keys() & NAME.findall(operands):
            if operation in ("convert", "bitcast") and f"ROOT {name} " not in fusion:
                views[name] = views[operand]
            elif operation == "slice":
                shares[views[operand]][rest.split("}")[0]] = sizes[name] / sizes[operand]
            else:
                shares[views[operand]]["whole"] = 1
    return sum(sizes[name] * min(1, sum(each.values())) for name, each in shares.items())


def figures(hlo, batch):
    """Each instruction of the entry computation that computes is a kernel or a library call."""
    fusions = dict(re.findall(r"^(%\S+) [^\n]*\{$(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    total, sizes = Counter(), {}
    for name, result, operation, operands, rest in INSTRUCTION.findall(hlo[hlo.index("\nENTRY") :]):
        sizes[name] = size_of(result)
        if operation in NO_KERNEL:
            continue
        if fusion := re.search(r"calls=(%[\w.-]+)", rest):
            read = bytes_read(fusions[fusion[1]])
        else:
            read = sum(sizes[each] for each in NAME.findall(operands))
        total.update(kernels=1, traffic=read + sizes[name])
        total.update(re.findall(r'custom_call_target="__cudnn\$conv(\w+)"', rest))
        for dtype, shape, size in arrays(result):
            if dtype == "f32" and len(shape) == 4 and shape[0] == batch:
                total["float32"] += size
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="+", help="architectures, or pool or block")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--hlo", type=Path, help="a folder for the optimised programs")
    arguments = parser.parse_args()
    jax.devices()  # finds the plugin
    print(
        "| network | rewrites | scratch, MB | kernels | traffic, MB | float32 activations, MB"
        " | cuDNN: forward, input, kernel |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name in arguments.networks:
        function, shapes = program(name, arguments.batch)
        for mode in arguments.modes:
            with MODES[mode]():
                compiled = compile_for_h100(function, shapes)
            hlo, scratch = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
            if arguments.hlo:
                (arguments.hlo / f"{name}-{mode}.hlo").write_text(hlo)
            n = figures(hlo, arguments.batch)
            print(
                f"| {name} | {mode} | {scratch / 1e6:,.0f} | {n['kernels']:,}"
                f" | {n['traffic'] / 1e6:,.0f} | {n['float32'] / 1e6:,.0f}"
                f" | {n['Forward'] + n['BiasActivationForward']}, {n['BackwardInput']},"
                f" {n['BackwardFilter']} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
