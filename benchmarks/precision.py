"""What bfloat16 and int8 cost in accuracy, for each pretrained tag.

    python benchmarks/precision.py FOLDER [TAG...]

FOLDER holds ImageNet photos in folders named by WordNet id. No photo is scored by a model that was
calibrated on it: alternate photos make two halves, and each half calibrates for the other.
"""

import argparse
from pathlib import Path

import numpy as np

import flax_inception as fi
from flax_inception.weights.pretrained import TIMM_TAGS

CALIBRATION_IMAGES = 32


def classes(model, batch, precision):
    """The top class of each image."""
    if precision != "int8":
        return np.asarray(model.compile(precision)(batch)).argmax(-1)
    found = np.zeros(len(batch), int)
    for half in 0, 1:
        others = batch[1 - half :: 2]
        calibration = others[np.linspace(0, len(others) - 1, CALIBRATION_IMAGES, dtype=int)]
        found[half::2] = np.asarray(model.compile(precision, calibration)(batch[half::2])).argmax(
            -1
        )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("tags", nargs="*", default=TIMM_TAGS)
    arguments = parser.parse_args()
    fi.setup()
    paths = sorted(arguments.folder.glob("n*/*"))
    print(f"Of {len(paths)} photos: right (the same class as in float32)\n")
    print("| tag | float32 | bfloat16 | int8 |\n|---|--:|--:|--:|")
    for tag in arguments.tags:
        model = fi.load(tag)
        batch = model.preprocess(paths)
        labels = [model.wordnet_ids.index(path.parent.name) for path in paths]
        exact, *rounded = (classes(model, batch, p) for p in ("float32", "bfloat16", "int8"))
        cells = (f"{(found == labels).sum()} ({(found == exact).sum()})" for found in rounded)
        print(f"| `{tag}` | {(exact == labels).sum()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
