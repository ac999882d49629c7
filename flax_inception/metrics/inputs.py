"""Sets of images as people have them, read in order and a few at a time."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..data.images import Picture, UnreadableImage, decode
from ..data.listing import SUFFIXES, image_files, is_visible
from ..errors import UserError
from ..inference.inputs import as_source
from ..weights.pytorch import to_numpy
from .pixels import ValueRange, as_pixels, check_images

# Gives one image's [H, W, 3] pixels. It holds all that it needs, so any thread may call it later.
Reader = Callable[[], np.ndarray]

CHUNK_VALUES = 2**22  # of an array, to convert or read at a time


class Images(NamedTuple):
    readers: Iterator[Reader]
    total: int | None  # if it is known beforehand


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever `zipfile` and NumPy raise for a damaged or encrypted one."""
    try:
        yield
    except UserError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Copy or save it again.") from error


def in_folder(path: Path) -> Images:
    if not (files := sorted(image_files(path))):
        raise UserError(f"There are no images in the folder {path}.")
    return Images((partial(_decoded, file, file) for file in files), len(files))


def in_zip(path: Path, members: Sequence[str]) -> Images:
    names = sorted(
        name
        for name in members
        if name.lower().endswith(SUFFIXES)
        and all(is_visible(part) for part in name.split("/") if part not in ("", ".", ".."))
    )
    if not names:
        raise UserError(f"There are no images in {path}.")

    def readers() -> Iterator[Reader]:
        with reading(path), zipfile.ZipFile(path) as archive:
            for name in names:
                yield partial(_decoded, archive.read(name), f"{name} in {path}")

    return Images(readers(), len(names))


def in_npy(path: Path, member: str | None, value_range: ValueRange | None) -> Images:
    """An .npy file, or one in an .npz. It is streamed: ADM's batches reach 10 GB."""
    with _open_npy(path, member) as (_, shape, _, dtype):
        check_images(batch_shape := _as_batch(shape), dtype, value_range)

    def readers() -> Iterator[Reader]:
        with _open_npy(path, member) as (file, _, fortran, _):
            if fortran:  # no image lies in one piece
                whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                yield from _in_array(whole, value_range)
                return
            size = math.prod(batch_shape[1:]) * dtype.itemsize
            for _ in range(batch_shape[0]):
                image = np.frombuffer(file.read(size), dtype).reshape(1, *batch_shape[1:])
                yield from _in_array(image, value_range)

    return Images(readers(), batch_shape[0])


def array_shape(path: Path, member: str) -> tuple[int, ...]:
    with _open_npy(path, member) as (_, shape, _, _):
        return shape


def in_memory(images: Any, value_range: ValueRange | None) -> Images:
    """An array, or any iterable of batches, single images and files."""
    if _is_array(images):
        images = images if isinstance(images.dtype, np.dtype) else to_numpy(images)
        check_images(shape := _as_batch(images.shape), images.dtype, value_range)
        return Images(_in_array(images, value_range), shape[0])
    if not isinstance(images, Iterable) or isinstance(images, Mapping | bytes):
        raise UserError(
            "A set of images is a path, an array or an iterable of batches, "
            f"not a {type(images).__name__}."
        )
    return Images(_in_iterable(images, value_range), None)


def _in_iterable(items: Iterable[Any], value_range: ValueRange | None) -> Iterator[Reader]:
    """Each item is copied before the next is asked for, which may refill its buffer or file."""
    for place, item in enumerate(items):
        if _is_array(item):
            yield from _in_array(to_numpy(item), value_range)
        elif isinstance(item, tuple | list | Mapping):
            raise UserError(
                f"Each batch must be one array of images, not a {type(item).__name__}. "
                "Leave the labels out: (images for images, labels in batches)."
            )
        else:
            source = as_source([item])
            for index in range(len(source)):
                picture = source[index][0]
                name = picture if isinstance(picture, str) else f"image {place}"
                if isinstance(items, Sized):
                    yield partial(_decoded, picture, name)
                else:
                    yield _decoded(picture, name).view


def _in_array(images: Any, value_range: ValueRange | None) -> Iterator[Reader]:
    if (shape := _as_batch(images.shape)) != images.shape:  # HDF5's arrays only slice
        images = np.reshape(images, shape)
    step = max(CHUNK_VALUES // max(math.prod(images.shape[1:]), 1), 1)
    for start in range(0, len(images), step):
        chunk = np.array(images[start : start + step])
        pixels = as_pixels(chunk, value_range)
        if value_range and chunk.dtype != np.uint8:
            _check_values(chunk.astype(np.float32), *value_range)
        yield from (image.view for image in pixels)


def _check_values(values: np.ndarray, black: float, white: float) -> None:
    """Generators overshoot a little, which is clipped. Far more than that is another scale."""
    if not np.isfinite(values).all():
        raise UserError("Some images hold NaN or infinity, so they have no score.")
    if np.mean(abs(values - (black + white) / 2) > 5 * (white - black)) > 0.5:
        raise UserError(
            f"These images run from {values.min():.4g} to {values.max():.4g}, far outside "
            f"value_range=({black:g}, {white:g}). State their true range."
        )


def _decoded(picture: Picture, name: str) -> np.ndarray:
    try:
        image = decode(picture)
    except UnreadableImage as error:
        raise UnreadableImage(
            f"Cannot read {name}: {error}. A score counts every image, so repair or remove it."
        ) from error
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _as_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """[N, H, W, C] for one image, for grey ones without a channel axis, and for `pmap`'s."""
    if len(shape) == 2 or (len(shape) == 3 and shape[-1] > 4 and shape[0] != 3):
        shape = (*shape, 1)
    return (math.prod(shape[:-3]), *shape[-3:]) if len(shape) > 2 else shape


def _is_array(item: Any) -> bool:
    return len(getattr(item, "shape", ())) > 1


@contextmanager
def _open_npy(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], Any, bool, np.dtype]]:
    """The file at its first value, and the array's shape, whether it is Fortran's, and type."""
    with reading(path), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if member else None
        file = stack.enter_context(archive.open(member) if archive and member else path.open("rb"))
        first = npy.read_magic(file) == (1, 0)
        yield file, *(npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
