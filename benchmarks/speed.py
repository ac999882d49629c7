"""This package against PyTorch, ONNX Runtime and OpenVINO, on the CPU or NVIDIA GPU at hand.

    python benchmarks/speed.py [NETWORK...] [--photos FOLDER] [--json FILE]

It prints every contender's rate, and then each speed target with its measured ratio.
"""

import argparse
import json
import os
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import loading
from cpuinfo import get_cpu_info
from race import Contender, Worker, race, start

from flax_inception.runtime import cores

F32, BF16, INT8 = "float32", "bfloat16", "int8"
RACES = ("train", "infer", "one-image")
PEERS = ("torch", "onnxruntime", "openvino")


def contenders(name, on_cpu, eager_only):
    """The field of one race. Ours comes first, as the reference."""
    work = "train" if name == "train" else "infer"
    if not on_cpu:  # few, since they all stay in the device's memory
        peers = [Contender("PyTorch", work, BF16, mode) for mode in ("channels-last", "compile")]
        return [Contender("ours", work, BF16), *peers]
    precisions = [F32] if eager_only else [F32, BF16]
    field = [Contender("ours", work, p) for p in precisions]
    field += [Contender("PyTorch", work, p, "channels-last") for p in precisions]
    if eager_only:
        return field
    field += [Contender("PyTorch", work, F32, "eager"), Contender("ours", work, F32, "plain")]
    field += [Contender("PyTorch", work, p, "compile") for p in precisions]
    if work == "infer":
        field += [Contender("ours", work, INT8), Contender("ONNX Runtime", work, F32)]
        field += [
            Contender("OpenVINO", work, p, mode)
            for p in (F32, BF16, INT8)
            for mode in ["", "streams"][: 2 if name == "infer" else 1]
        ]
    return field


def targets(name, results, on_cpu):
    """The (row, rival, ratio, target) of each target that this race decides."""

    def best(wanted):
        return max(filter(wanted, results), key=lambda c: results[c].rate, default=None)

    def ours(*precisions):
        return best(lambda c: c.library == "ours" and not c.mode and c.precision in precisions)

    def peer(*precisions, mode=None):
        return best(
            lambda c: c.library != "ours" and c.precision in precisions and mode in (None, c.mode)
        )

    rows = {
        "train": [
            ("train, float32", ours(F32), peer(F32), 2.0),
            ("train, bfloat16", ours(BF16), peer(BF16), 1.75),
        ],
        "infer": [
            (f"inference, {p}", ours(p), peer(p), target)
            for p, target in {F32: 1.75, BF16: 2.0, INT8: 1.4}.items()
        ],
        "one-image": [(f"one image, {p}", ours(p), peer(p), 1.2) for p in (F32, BF16, INT8)],
    }[name]
    if not on_cpu:
        rows = [(f"{name}, bfloat16", ours(BF16), peer(BF16, mode="compile"), 1.3)]
    for row, own, rival, target in rows:
        if own and rival:
            yield row, str(rival), results[own].rate / results[rival].rate, target
    for precision in (F32, BF16) if name == "train" and on_cpu else ():
        rival = Contender("PyTorch", "train", precision, "channels-last")
        if (own := ours(precision)) and rival in results:
            ratio = results[rival].memory / results[own].memory
            yield f"peak memory of a train step, {precision}", str(rival), ratio, 1.0


def first_results(results, folder, images):
    """The rows for the time to a first result: in the race, and again with a warm cache."""
    rival = Contender("PyTorch", "infer", F32, "compile")
    if rival not in results:
        return
    ours = [c for c in results if c[:4] == ("ours", "infer", F32, "")]
    cold = {c: results[c].first for c in [rival, *ours]}
    warm = {c: start(c, folder, images).close().first for c in cold}
    for own, (cache, seconds) in product(ours, {"cold": cold, "warm": warm}.items()):
        against = f"{rival}: {seconds[own]:.1f} s against {seconds[rival]:.1f} s"
        yield own.jax, f"first result, {cache}", against, seconds[rival] / seconds[own], 2.0


def print_results(title, results, macs, rates):
    columns = "images/s | range | of matrix rate | first result | GiB until then | GiB after"
    print(f"\n| {title} | {columns} |")
    print("|---" + "|--:" * 6 + "|")
    for contender, result in results.items():
        work = macs * (3 if contender.work == "train" else 1) * result.rate
        spread = f"{min(result.rates):.1f} to {max(result.rates):.1f}"
        print(
            f"| {contender} | {result.rate:.1f} | {spread}"
            f" | {work / rates[contender.precision]:.0%} | {result.first:.1f} s"
            f" | {result.first_memory / 2**30:.2f} | {result.memory / 2**30:.2f} |",
            flush=True,
        )


def survey(pythons, scratch):
    """What each Python's JAX finds the device to be."""
    print(f"{cores()} cores of {get_cpu_info()['brand_raw']}", end="")
    print(*(f", {p} {version(p)}" for p in PEERS if find_spec(p)), sep="")
    machines = {}
    for python in pythons:
        machines[python] = machine = Worker(["matrix_rate"], scratch, python).close().first_reply
        rates = {p: round(rate / 1e9) for p, rate in machine["rates"].items()}
        print(f"JAX {machine['jax']} on {machine['device']}: matrix rate in GMAC/s {rates}")
    os.environ["BENCHMARK_MACHINE"] = json.dumps({"cores": cores(), **machine})
    return machines


def measure(arguments, scratch):
    machines = survey([sys.executable, *arguments.also], scratch)
    versions = {python: f"JAX {machine['jax']}" for python, machine in machines.items()}
    rates = {p: max(m["rates"][p] for m in machines.values()) for p in (F32, BF16, INT8)}
    on_cpu = machines[sys.executable]["platform"] == "cpu"
    batch = arguments.batch or (16 if on_cpu else 256)
    for network in arguments.networks:
        folder = scratch / network
        request = ["prepare", folder, network, batch, arguments.size]
        macs = Worker(request, folder).close().first_reply["macs"]
        for name in arguments.races:
            field = contenders(name, on_cpu, arguments.eager_only)
            if not (folder / "reference.pt").exists():
                field = [field[0], field[0]._replace(mode="plain")]
            field = [c for each in field for c in on_each_jax(each, versions)]
            field = [c for c in field if not any(t in f"{c.work} {c}" for t in arguments.skip)]
            if any(c.library in ("ONNX Runtime", "OpenVINO") for c in field):
                Worker(["export", folder], folder).close()
            images = 1 if name == "one-image" else batch
            results = race(field, folder, images, arguments.rounds, arguments.turn)
            print_results(f"{network}: {name}, batch {images}", results, macs, rates)
            for jax in versions.values():
                seen = {c: result for c, result in results.items() if c.jax in ("", jax)}
                yield from ((network, jax, *row) for row in targets(name, seen, on_cpu))
            if name == "infer" and not arguments.keep:
                yield from ((network, *row) for row in first_results(results, folder, images))
    if arguments.photos:
        own, rival = loading.rates(arguments.photos)
        against = f"DataLoader: {own:.0f} against {rival:.0f}"
        yield "", "", "JPEG files to batches", against, own / rival, 1.3


def on_each_jax(contender, versions):
    if contender.library != "ours":
        return [contender]
    return [contender._replace(python=python, jax=jax) for python, jax in versions.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=["googlenet_torchvision", "inception_v3"])
    parser.add_argument("--races", nargs="+", choices=RACES, default=RACES)
    parser.add_argument("--batch", type=int, help="16 on a CPU, else 256")
    parser.add_argument("--size", type=int, help="of the images; by default the network's")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn", type=float, default=1, help="the least seconds of a turn")
    parser.add_argument("--eager-only", action="store_true", help="just channels-last float32")
    parser.add_argument("--skip", nargs="+", default=[], help='such as "train PyTorch compile"')
    parser.add_argument("--also", nargs="+", default=[], help="Pythons with another JAX, for ours")
    parser.add_argument("--photos", help="class folders of JPEG files, to time loading too")
    parser.add_argument("--keep", type=Path, help="keep compile caches here: no start is cold then")
    parser.add_argument("--json", type=Path, help="write the targets here too, for chart.py")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(measure(arguments, arguments.keep or Path(scratch)))
    print(
        "\n| network | on | work | against | ratio | target | met |\n|---|---|---|---|--:|--:|---|"
    )
    for *names, ratio, target in rows:
        met = "yes" if ratio >= target else "no"
        print(f"| {' | '.join(names)} | {ratio:.2f} | {target} | {met} |")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
