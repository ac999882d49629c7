"""FID's speed against torch-fidelity's, its stages at full size, and bfloat16's effect on it.

    python benchmarks/fid.py command PHOTOS [--images 1000] [--peer-batch-size 8]
    python benchmarks/fid.py stages [--images 50000]
    python benchmarks/fid.py bfloat16 PHOTOS [--images 1000]

The two sets are 256x256 PNG files, cropped at random from the photos in the folder PHOTOS. The
weights are torchvision's, widened to the 2015 network's shapes, unless `--weights` names a file.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import flax_inception as fi
from flax_inception.data.listing import image_files
from tests.metrics.weights import save, trained_state


def write_crops(photos, folder, count, seed, blur=0.0):
    folder.mkdir()
    random, photos = np.random.default_rng(seed), list(image_files(photos))
    for index in range(count):
        photo = Image.open(photos[index % len(photos)]).convert("RGB")
        side = random.uniform(0.5, 1) * min(photo.size)
        corner = random.uniform(0, np.array(photo.size) - side)
        crop = photo.resize((256, 256), box=(*corner, *(corner + side)))
        crop.filter(ImageFilter.GaussianBlur(blur)).save(
            folder / f"{index:05}.png", compress_level=1
        )
    return folder


def run(name, *command):
    """The last JSON object that the command prints, and its seconds."""
    used = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])  # noqa: E731
    start, before = time.perf_counter(), used()
    program = Path(sys.executable).with_name(name)
    out = subprocess.run([program, *map(str, command)], check=True, capture_output=True).stdout
    (score,) = json.loads(out[out.rindex(b"{") :]).values()
    return score, time.perf_counter() - start, used() - before


def command(options, folder):
    sets = [write_crops(options.photos, folder / n, options.images, ord(n)) for n in "ab"]
    few = write_crops(options.photos, folder / "few", 2, 0)
    flags = "--weights", options.weights, "--json"
    run("flax-inception", "fid", few, few, *flags)  # fills the caches of kernels and programs
    ours = run("flax-inception", "fid", *sets, *flags)
    peer = run(
        *("fidelity", "--input1", sets[0], "--input2", sets[1], "--fid", "--json", "--silent"),
        *("--cpu", "--no-cache", "--feature-extractor-weights-path", options.weights),
        *("--batch-size", options.peer_batch_size),
    )
    for name, (score, wall, cpu) in {"flax-inception": ours, "torch-fidelity": peer}.items():
        print(f"{name}: FID {score:.6f}, {wall:.1f} s ({cpu:.1f} s of CPU time)")
    print(
        f"{peer[1] / ours[1]:.2f} times as fast ({peer[2] / ours[2]:.2f} in CPU time). "
        f"The scores differ by {abs(ours[0] / peer[0] - 1):.1e}."
    )


def stages(options, _):
    from flax_inception.metrics.features import Settings
    from flax_inception.metrics.frechet import frechet_distance
    from flax_inception.metrics.neighbours import neighbour_metrics
    from flax_inception.metrics.subsets import inception_score, kernel_distance

    def timed(name, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        print(f"{name}: {time.perf_counter() - start:.2f} s", flush=True)
        return result

    def moments(rows):
        statistics = fi.FIDStatistics(Settings())
        for start in range(0, len(rows), 16):
            statistics.update({"pool": rows[start : start + 16]})
        return statistics.summary().moments["pool"]

    sides = np.random.default_rng(0).random((2, options.images, 2048), np.float32)
    both = timed("means and covariances", lambda: list(map(moments, sides)))
    timed("Fréchet distance", frechet_distance, *both)
    timed("Inception Score", inception_score, sides[0, :, :1008])
    timed("KID", kernel_distance, *sides)
    timed("precision, recall, density and coverage", neighbour_metrics, *sides)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


def bfloat16(options, folder):
    from flax_inception.metrics.inputs import in_folder

    fi.setup()
    blurs = {"reference": 0, "other crops": 0, "blurred crops": 1}
    metrics, sets = "fid,sfid,is", {}
    for seed, (name, blur) in enumerate(blurs.items()):
        crops = write_crops(options.photos, folder / name, options.images, seed, blur)
        for precision in "float32", "bfloat16":
            features = fi.FIDFeatures(options.weights, precision=precision)
            sets[name, precision] = statistics = fi.FIDStatistics(features, metrics)
            for batch in features.stream(in_folder(crops).readers):
                statistics.update(batch)
    for name, precision in list(sets)[2:]:
        scores = fi.generative_metrics(sets[name, precision], sets["reference", precision], metrics)
        print(name, precision, {metric: round(score, 4) for metric, score in scores.items()})


if __name__ == "__main__":
    benchmarks = {"command": command, "stages": stages, "bfloat16": bfloat16}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("photos", nargs="?")
    parser.add_argument("--images", type=int, help="in each set")
    parser.add_argument("--weights")
    parser.add_argument("--peer-batch-size", type=int, default=8)
    options = parser.parse_args()
    options.images = options.images or (50_000 if options.benchmark == "stages" else 1000)
    with tempfile.TemporaryDirectory() as folder:
        if options.benchmark != "stages":
            if not options.photos:
                parser.error(f"{options.benchmark} needs a folder of photos")
            options.weights = options.weights or save(trained_state(), Path(folder, "weights.pth"))
        benchmarks[options.benchmark](options, Path(folder))
