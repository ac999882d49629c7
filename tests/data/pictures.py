"""Small pictures and folders for the tests."""

import io
import zlib

import numpy as np
from PIL import Image


def photo(width=60, height=40, seed=0):
    """A smooth colour picture without symmetries."""
    knots = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(knots).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def fill(folder, names):
    """Save a different photo under each relative name, and return their paths."""
    paths = [folder / name for name in names]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(seed=seed).save(path, format="PNG")
    return paths


def numbered(count, side=4):
    """uint8 [count, side, side, 1], where every pixel of image i is i."""
    return np.arange(count, dtype=np.uint8)[:, None, None, None] * np.ones((side, side, 1), "uint8")
