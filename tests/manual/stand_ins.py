"""Tiny networks and files, under the names that the manual's examples use."""

import shutil
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from PIL import Image

import flax_inception as fi
from flax_inception import layers
from flax_inception.inference import load
from flax_inception.inference.compile import Compiled
from flax_inception.metrics import features
from flax_inception.models import ARCHITECTURES
from flax_inception.training import job
from tests.inference.small_models import model_of
from tests.training.toys import Side

# The real network's stages that the examples name.
STAGES = {
    "inception_v3": ("Mixed_5d", "Mixed_6e", "Mixed_7a", "Mixed_7b"),
    "googlenet_bn": ("inception4a", "inception4d"),
}


def tiny(architecture):
    """The architecture's class, with its options but with one convolution for each stage."""

    class Tiny(ARCHITECTURES[architecture].module):
        def layers(self):
            for name in STAGES[architecture]:
                yield fi.Conv(4, 1, 2, norm=fi.BatchNorm(), name=name)
                if self.aux_heads:
                    yield Side(self.num_classes, name=f"aux_{name}")
            yield layers.GlobalAveragePool()

    return Tiny


def classifier(module, preprocessing, labels):
    variables = model_of(module, preprocessing).variables
    return fi.Model(module, variables, preprocessing, labels)


def lenet(channels, labels):
    preprocessing = fi.Preprocessing(32, mean=(0.5,) * channels, std=(0.5,) * channels)
    return classifier(fi.create("lenet", num_classes=len(labels)), preprocessing, labels)


def shrink_networks(patch):
    for name in STAGES:
        patch.setitem(ARCHITECTURES, name, replace(ARCHITECTURES[name], module=tiny(name)))
    labels = ("cat", "dog", "tabby", *(f"class {index}" for index in range(3, 1000)))
    pretrained = classifier(fi.create("inception_v3"), fi.Preprocessing(75), labels)
    patch.setattr(load, "from_tag", lambda tag: pretrained.to_stored())


class FirstValues(nn.Module):
    """For FID's network."""

    def __call__(self, x):
        return jnp.tanh(x.reshape(len(x), -1)[:, : sum(features.WIDTHS.values())])


def shrink_fid(patch):
    network = Compiled(FirstValues(), {})
    patch.setattr(features, "default_file", Path)
    patch.setattr(features, "_load", lambda *_: (network, "0" * 64))


class MyNet(nn.Module):
    classes: int = 10
    classifier = "head"

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes, name="head")(x.mean((1, 2)))


class Planned(Exception):
    """`fi.train` has accepted its arguments, and is about to compile."""


def shorten_training(patch):
    """One run is real. Later calls check their arguments and data, and then get a copy of it."""
    result, train = fi.train(MyNet(), "digits", "runs/real", steps=2, quiet=True), fi.train

    def stop(*_):
        raise Planned

    def planned_only(model=None, data="digits", out=None, **settings):
        try:
            train(model, data, None, **settings)
        except Planned:
            if out:
                shutil.copytree(result.folder, out, dirs_exist_ok=True)
        return result

    patch.setattr(job, "Progress", stop)
    patch.setattr(fi, "train", planned_only)
    planned_only.__doc__, planned_only.__wrapped__ = train.__doc__, train


def write_files():
    random = np.random.default_rng(0)
    pictures = ["cat.jpg", "dog.jpg", "seven.png", "chelsea.png", "coffee.png"]
    pictures += [f"holiday/{i}.jpg" for i in range(2)] + [f"samples/{i}.png" for i in range(10)]
    classes = [f"{name}/{i}.png" for name in ("cat", "dog") for i in range(5)]
    pictures += [f"{folder}/{each}" for folder in ("pets", "photos") for each in classes]
    for path in map(Path, pictures):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (80, 90, 3), np.uint8)).save(path)
    rows = (f"pets/{each},{Path(each).parent}\n" for each in classes)
    Path("labels.csv").write_text("path,label\n" + "".join(rows))
    np.savez("samples.npz", random.integers(0, 256, (10, 8, 8, 3), np.uint8))
    fi.generative_metrics("photos", metrics="fid", save_stats="photos.npz")
    shutil.copy("photos.npz", "VIRTUAL_imagenet256_labeled.npz")
    shutil.copy("photos.npz", "reference.npz")
    Path("runs").mkdir()
    lenet(3, ("cat", "dog")).save("runs/pets")
    lenet(3, ("cat", "dog")).save("pets.safetensors")
