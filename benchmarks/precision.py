"""What bfloat16 and int8 cost in accuracy, for each pretrained tag.

    python benchmarks/precision.py FOLDER [TAG...]

FOLDER holds ImageNet photos in folders named by WordNet id. No photo is scored by a model that was
calibrated on it: alternate photos make two halves, and each half calibrates for the other.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import flax_inception as fi
from flax_inception.weights.pretrained import TIMM_TAGS

CALIBRATION_IMAGES = 32


def calibrated(model, batch):
    logits = np.zeros((len(batch), len(model.labels)), np.float32)
    for half in 0, 1:
        others = batch[1 - half :: 2]
        calibration = others[np.linspace(0, len(others) - 1, CALIBRATION_IMAGES, dtype=int)]
        logits[half::2] = model.compile("int8", calibration)(batch[half::2])
    return logits


def from_batch_norm(model, batch):
    return model.compile("int8")(batch) if "batch_stats" in model.variables else None


def autocast(model, batch):
    reference = fi.to_torch(model).to(memory_format=torch.channels_last)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        parts = torch.tensor(batch).permute(0, 3, 1, 2).split(20)
        return torch.cat([reference(part).float() for part in parts])


COLUMNS = {
    "bfloat16": lambda model, batch: model.compile("bfloat16")(batch),
    "PyTorch's autocast": autocast,
    "int8, calibrated": calibrated,
    "int8, from batch norm": from_batch_norm,
}


def cell(logits, exact, labels):
    if logits is None:
        return ""
    logits = np.asarray(logits)
    right, same = ((logits.argmax(-1) == other).sum() for other in (labels, exact.argmax(-1)))
    return f"{right} ({same}), {np.linalg.norm(logits - exact) / np.linalg.norm(exact):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("tags", nargs="*", default=TIMM_TAGS)
    arguments = parser.parse_args()
    fi.setup()
    paths = sorted(arguments.folder.glob("n*/*"))
    print(f"Of {len(paths)} photos: right (the same class as in float32), the logits' error\n")
    print(f"| tag | float32 | {' | '.join(COLUMNS)} |\n|---|--:|--:|--:|--:|--:|")
    for tag in arguments.tags:
        model = fi.load(tag)
        batch = model.preprocess(paths)
        labels = [model.wordnet_ids.index(path.parent.name) for path in paths]
        exact = np.asarray(model.compile()(batch))
        cells = " | ".join(cell(run(model, batch), exact, labels) for run in COLUMNS.values())
        print(f"| `{tag}` | {(exact.argmax(-1) == labels).sum()} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
