"""JPEG files to augmented batches: our loader against torchvision's DataLoader, on the same cores.

    python benchmarks/loading.py FOLDER

FOLDER has a folder of JPEG files for each class. Both sides make uint8 batches of 224-pixel random
crops, flipped and changed in brightness, contrast and saturation. torchvision is timed on Pillow
and on its own tensor decoder, with a worker a core, and the faster one counts.

With --gil it gives this process's processor time for each image that worker processes decode. NumPy
copies the pixels without the GIL, so the rest of that time bounds how long the GIL is held.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import deque
from contextlib import closing
from dataclasses import replace
from itertools import islice
from unittest import mock

import numpy as np
from race import ENVIRONMENT

from flax_inception.runtime import cores

SIZE, BATCH = 224, 16
WARM_UP, BATCHES = 8, 100
LOADERS = ("ours", "torchvision-pillow", "torchvision-tensor")


def ours(folder, photometric, batch=BATCH):
    from flax_inception.data.augmentation import PAPER
    from flax_inception.data.batches import train_batches
    from flax_inception.data.datasets import open_dataset
    from flax_inception.data.preprocessing import Preprocessing

    data, augmentation = open_dataset(folder), replace(PAPER, photometric=photometric)
    return train_batches(data.train, Preprocessing(SIZE), augmentation, batch, seed=0)


def torchvision(folder, photometric, tensors):
    import torch
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    from flax_inception.data.datasets import open_dataset

    steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    steps += [v2.ColorJitter(*[photometric] * 3)] if photometric else []
    if tensors:
        data = ImageFolder(folder, v2.Compose(steps), loader=lambda p: decode_image(p, "RGB"))
    else:
        data = ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()]))
    train = open_dataset(folder).train
    data.samples = [train[index] for index in range(len(train))]  # the same files as ours
    order = torch.utils.data.RandomSampler(data, num_samples=2 * BATCH * (WARM_UP + BATCHES))
    options = {"num_workers": cores(), "multiprocessing_context": "fork"}
    return iter(torch.utils.data.DataLoader(data, BATCH, sampler=order, **options))


def rate(loader, folder, photometric):
    """One loader's images a second, in this process."""
    if loader == "ours":
        batches = ours(folder, photometric)
    else:
        batches = torchvision(folder, photometric, tensors=loader.endswith("tensor"))
    for _ in islice(batches, WARM_UP):
        pass
    start = time.perf_counter()
    for _ in islice(batches, BATCHES):
        pass
    return BATCH * BATCHES / (time.perf_counter() - start)


def own_time(folder, batch):
    """Milliseconds of processor time an image in all of this process's threads, and in copying."""
    copy, copying = np.copyto, []

    def timed_copy(*arrays):
        start = time.thread_time()
        copy(*arrays)
        copying.append(time.thread_time() - start)

    with closing(ours(folder, 0.4, batch)) as batches, mock.patch("numpy.copyto", timed_copy):
        deque(islice(batches, 1024 // batch), maxlen=0)
        copying.clear()
        start = time.process_time()
        deque(islice(batches, 4096 // batch), maxlen=0)
        return 1e3 * (time.process_time() - start) / 4096, 1e3 * sum(copying) / 4096


def rates(folder, rounds=3, photometric=0.4):
    """Images a second, ours and torchvision's best: medians of processes that take turns."""
    found = {loader: [] for loader in LOADERS}
    for loader in LOADERS * rounds:
        options = ["--only", loader, "--photometric", str(photometric)]
        command = [sys.executable, __file__, str(folder), *options]
        printed = subprocess.check_output(command, env=os.environ | ENVIRONMENT)
        found[loader].append(float(printed))
    for loader, values in found.items():
        print(f"{loader}: {', '.join(f'{v:.0f}' for v in values)} images/s", file=sys.stderr)
    own, *peers = map(statistics.median, found.values())
    return own, max(peers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--photometric", type=float, default=0.4, help="0: crop and flip only")
    parser.add_argument("--only", choices=LOADERS, help="print this loader's rate alone")
    parser.add_argument("--gil", action="store_true", help="what workers cost this process")
    arguments = parser.parse_args()
    if arguments.gil:
        os.environ.setdefault("FLAX_INCEPTION_WORKERS", "2")
        for batch in (32, 512):
            total, copying = own_time(arguments.folder, batch)
            print(f"Batch {batch}: {total - copying:.3f} ms an image, and {copying:.3f} copying")
    elif arguments.only:
        print(rate(arguments.only, arguments.folder, arguments.photometric))
    else:
        own, peer = rates(arguments.folder, photometric=arguments.photometric)
        print(f"ours {own:.0f} images/s, torchvision {peer:.0f}: {own / peer:.2f}x")
