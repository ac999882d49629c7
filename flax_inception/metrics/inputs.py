"""Sets of images as people have them, read in order and a few at a time."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from ..data.images import Picture, UnreadableImage, decode
from ..data.listing import SUFFIXES, image_files, is_visible
from ..errors import UserError
from ..inference.inputs import as_source
from ..weights.pytorch import to_numpy
from .pixels import ValueRange, as_pixels, check_images

# Gives one image's [H, W, 3] pixels. It holds all that it needs, so any thread may call it later.
Reader = Callable[[], np.ndarray]
Shape = tuple[int, ...]

CHUNK_VALUES = 2**22  # of an array, to convert or read at a time
FORTRAN_BYTES = 2**28  # of images, to gather in each pass over a file in Fortran order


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


def in_zip(path: Path, members: Sequence[zipfile.ZipInfo]) -> Images:
    """By member and not by name, since appending to a zip file can repeat a name."""
    found = sorted((m for m in members if _is_image(m.filename)), key=attrgetter("filename"))
    if not found:
        raise UserError(f"There are no images in {path}.")

    def readers() -> Iterator[Reader]:
        with reading(path), zipfile.ZipFile(path) as archive:
            for member in found:
                yield partial(_decoded, archive.read(member), f"{member.filename} in {path}")

    return Images(readers(), len(found))


def _is_image(name: str) -> bool:
    parts = (part for part in name.split("/") if part not in ("", ".", ".."))
    return name.lower().endswith(SUFFIXES) and all(map(is_visible, parts))


def in_npy(path: Path, member: str | None, value_range: ValueRange | None) -> Images:
    """An .npy file, or one in an .npz. It is streamed: ADM's batches reach 10 GB."""
    with _open_npy(path, member) as (_, shape, _, dtype):
        check_images(batch_shape := _as_batch(shape), dtype, value_range)

    def readers() -> Iterator[Reader]:
        with _open_npy(path, member) as (file, _, fortran, _):
            for image in (_fortran_order if fortran else _c_order)(file, shape, dtype):
                yield from _in_array(image[None], value_range)

    return Images(readers(), batch_shape[0])


def _c_order(file: IO[bytes], shape: Shape, dtype: np.dtype) -> Iterator[np.ndarray]:
    count, *image = _as_batch(shape)
    for _ in range(count):
        yield np.frombuffer(file.read(math.prod(image) * dtype.itemsize), dtype).reshape(image)


def _fortran_order(file: IO[bytes], shape: Shape, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Such a file has a row for each pixel value and a column for each image."""
    count, *image = _as_batch(shape)
    values, origin = math.prod(image), file.tell()
    columns = np.arange(count).reshape(shape[:-3] or count, order="F").ravel()
    step = max(FORTRAN_BYTES // (values * dtype.itemsize), 1)
    for start in range(0, count, step):
        file.seek(origin)
        wanted = columns[start : start + step]
        gathered = np.empty((values, len(wanted)), dtype)
        for row in gathered:
            row[:] = np.frombuffer(file.read(count * dtype.itemsize), dtype).reshape(count)[wanted]
        yield from (column.reshape(image, order="F") for column in gathered.T)


def array_shape(path: Path, member: str) -> Shape:
    with _open_npy(path, member) as (_, shape, _, _):
        return shape


def in_memory(images: Any, value_range: ValueRange | None) -> Images:
    """An array, or any iterable of batches, single images and files."""
    if _is_array(images):
        check_images(shape := _as_batch(images.shape), to_numpy(images[:0]).dtype, value_range)
        return Images(_in_array(images, value_range), shape[0])
    if not isinstance(images, Iterable) and isinstance(images, Sized):  # PyTorch's Dataset
        dataset: Any = images
        images = (dataset[index] for index in range(len(dataset)))
    if not isinstance(images, Iterable) or isinstance(images, Mapping | bytes):
        raise UserError(
            "A set of images is a path, an array or an iterable of batches, "
            f"not a {type(images).__name__}."
        )
    return Images(_in_iterable(images, value_range), None)


def _in_iterable(items: Iterable[Any], value_range: ValueRange | None) -> Iterator[Reader]:
    """Each item is copied before the next is asked for, which may refill its buffer or file."""
    grey_batches = False
    for place, item in enumerate(items):
        if _is_array(item):
            if len(item.shape) == 3 and item.shape[-1] > 4 and not grey_batches:
                grey_batches = len(item) not in (1, 3)
                item = _one_rgb_image(item) if len(item) == 3 else item
            yield from _in_array(item, value_range)
        elif isinstance(item, list) and all(isinstance(each, Image.Image) for each in item):
            yield from _in_iterable(item, value_range)  # a batch of a Diffusers pipeline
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


def _one_rgb_image(item: Any) -> Any:
    """[3, H, W] could be three grey images, except by PyTorch's convention."""
    if not hasattr(item, "detach"):
        raise UserError(
            f"An array of shape {item.shape} is one RGB image or three grey ones. "
            "Give it as [1, 3, H, W] or as [3, H, W, 1]."
        )
    return item[None]


def _in_array(images: Any, value_range: ValueRange | None) -> Iterator[Reader]:
    if (shape := _as_batch(images.shape)) != images.shape:  # HDF5's arrays only slice
        images = images.reshape(shape) if hasattr(images, "reshape") else np.reshape(images, shape)
    step = max(CHUNK_VALUES // max(math.prod(images.shape[1:]), 1), 1)
    for start in range(0, len(images), step):
        chunk = np.array(to_numpy(images[start : start + step]))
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


def _as_batch(shape: Shape) -> Shape:
    """[N, H, W, C] for one image, for grey ones without a channel axis, and for `pmap`'s."""
    if len(shape) == 2 or (len(shape) == 3 and shape[-1] > 4):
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
