"""Every kind of input gives the same pixels, and a bad one a message before any network loads."""

import tracemalloc
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import flax_inception as fi
from flax_inception.metrics import inputs
from flax_inception.metrics.sets import open_set


def pixels(source, value_range=None):
    readers = list(open_set(source, "the samples", value_range).images.readers)
    return np.stack([read() for read in readers])


def write_folder(folder, images):
    for index, image in enumerate(images):
        (path := folder / f"{index // 10}" / f"{index:02}.png").parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def test_folders_and_zip_files_are_read_in_order_without_litter(images, tmp_path):
    (folder := tmp_path / "set").mkdir()
    files = sorted(write_folder(folder, images).rglob("*.png"))
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for file in files[::-1]:
            archive.write(file, file.relative_to(tmp_path))
        for litter in "__MACOSX/set/00.png", "set/._00.png", "dataset.json":
            archive.writestr(litter, "?")
    for source in folder, str(folder), tmp_path / "set.zip", files, map(Image.open, files):
        np.testing.assert_array_equal(pixels(source), images)


def test_array_files(images, tmp_path):
    np.savez(tmp_path / "adm.npz", images, np.arange(24))
    np.savez_compressed(tmp_path / "named.npz", labels=np.arange(24), images=images)
    np.savez(tmp_path / "fortran.npz", np.asfortranarray(images))
    np.savez(tmp_path / "channels_first.npz", images.transpose(0, 3, 1, 2))
    np.save(tmp_path / "plain.npy", images)
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(pixels(file), images)


def test_an_npz_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", np.zeros((2000, 64, 64, 3), np.uint8))
    tracemalloc.start()
    count = sum(1 for _ in open_set(tmp_path / "big.npz", "", None).images.readers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 2e6) == (2000, True)


def test_fortran_order_is_streamed_too(images, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "FORTRAN_BYTES", 5 * images[0].nbytes)
    path, grey = tmp_path / "fortran.npz", images[..., [0, 0, 0]]
    for array, expected in (images.reshape(4, 6, 40, 56, 3), images), (images[..., 0], grey):
        np.savez_compressed(path, np.asfortranarray(array))
        np.testing.assert_array_equal(pixels(path), expected)
    monkeypatch.setattr(inputs, "FORTRAN_BYTES", 2**19)
    np.savez(path, np.zeros((4000, 32, 32), np.uint8, order="F"))
    tracemalloc.start()
    next(open_set(path, "", None).images.readers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_name_that_a_zip_file_repeats_gives_each_image(images, tmp_path):
    for image in images[:3]:
        with zipfile.ZipFile(tmp_path / "set.zip", "a") as archive, archive.open("0.png", "w") as f:
            Image.fromarray(image).save(f, "png")
    np.testing.assert_array_equal(pixels(tmp_path / "set.zip"), images[:3])


def test_pytorchs_tensors_datasets_and_loaders(images):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(images).permute(0, 3, 1, 2)
    dataset = torch.utils.data.Subset(tensor, range(24))
    for source in tensor, dataset, torch.utils.data.DataLoader(dataset, 7):
        np.testing.assert_array_equal(pixels(source), images)
    np.testing.assert_array_equal(pixels(tensor.bfloat16().requires_grad_(), (0, 255)), images)
    for grey in tensor[:, :1], tensor[:, 0], tensor[:, 0].split(7), list(tensor[:, :1]):
        np.testing.assert_array_equal(pixels(grey), images[..., [0, 0, 0]])


def test_arrays_and_batches(images):
    by_device = images.reshape(4, 6, 40, 56, 3)
    uneven = [images[:5], images[5:5], jnp.asarray(images[5:])]
    for source in images, jnp.asarray(images), by_device, list(images), uneven, iter([by_device]):
        np.testing.assert_array_equal(pixels(source), images)
    pictures = ([Image.fromarray(image) for image in batch] for batch in by_device)
    np.testing.assert_array_equal(pixels(pictures), images)
    assert len(pixels(images[:3, ..., 0])) == 3
    last_of_three = np.split(images[..., 0], [21])
    for grey in images[..., 0], images[..., :1], list(images[..., 0]), last_of_three:
        np.testing.assert_array_equal(pixels(grey), images[..., [0, 0, 0]])


def test_a_refilled_buffer_or_file_counts_as_it_was(images, tmp_path):
    def buffers(buffer):
        for batch in np.split(images, 4):
            buffer[:] = batch
            yield buffer

    def files(path):
        for image in images:
            Image.fromarray(image).save(path)
            yield path

    np.testing.assert_array_equal(pixels(buffers(images[:6].copy())), images)
    np.testing.assert_array_equal(pixels(files(tmp_path / "sample.png")), images)


def test_floats_are_clipped_and_rounded_in_their_stated_range(images):
    np.testing.assert_array_equal(pixels(images / 127.5 - 1.001, (-1, 1)), images)
    np.testing.assert_array_equal(pixels(jnp.asarray(images, jnp.bfloat16), (0, 255)), images)
    np.testing.assert_array_equal(pixels(images, (-1, 1)), images)  # the other set may be uint8
    assert pixels(images / 200, (0, 1)).max() == 255


@pytest.mark.parametrize(
    ("make", "value_range", "message"),
    [
        (lambda x: x / 255, None, "float64, whose range is not known"),
        (lambda x: x.astype(int), None, "range is not known"),
        (lambda x: x.astype(float), (0, 1), "far outside"),
        (lambda x: x * np.nan, (0, 1), "NaN"),
        (lambda x: list(x[..., 0].reshape(8, 3, 40, 56)), None, "one RGB image or three grey"),
        (lambda x: x[..., :2], None, r"\[N, H, W, 3\]"),
        (lambda x: [(x, np.arange(24))], None, "Leave the labels out"),
        (lambda x: 3, None, "not a int"),
        (lambda x: "nowhere", None, "no file or folder"),
        (lambda x: "", None, "no file or folder"),
    ],
)
def test_bad_images_are_refused(make, value_range, message, images):
    with pytest.raises(fi.UserError, match=message):
        pixels(make(images), value_range)


def test_bad_files_are_named(images, tmp_path):
    with pytest.raises(fi.UserError, match="no images in the folder"):
        pixels(tmp_path)
    (write_folder(tmp_path, images) / "1" / "12.png").write_bytes(b"")
    with pytest.raises(fi.UnreadableImage, match=r"12\.png"):
        pixels(tmp_path)
    with pytest.raises(fi.UserError, match="no set of images"):
        pixels(tmp_path / "0" / "00.png")
    np.savez(path := tmp_path / "x.npz", images)
    whole = path.read_bytes()
    for damaged in whole[:9000], whole[:90_000] + b"?!" + whole[90_002:]:
        path.write_bytes(damaged)
        with pytest.raises(fi.UserError, match=r"Cannot read .*x\.npz"):
            pixels(path)
    np.savez(path, loss=np.arange(3))
    with pytest.raises(fi.UserError, match="holds 'loss'"):
        pixels(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "fid,lpips"}, "any of fid, sfid"),
        ({"resize": "bicubic"}, "one of tensorflow"),
        ({"value_range": (1, 0)}, "black, white"),
        ({"precision": "int8"}, "float32 or bfloat16"),
        ({"reference": None}, "needs a reference"),
        ({"metrics": "is"}, "is needs at least 10 images, and the samples"),
        ({"save_stats": "stats.txt"}, r"end its name with \.npz"),
        ({"save_stats": f"{__file__}/stats.npz"}, "not a writable folder"),
        ({}, "no weights file"),
    ],
)
def test_bad_settings_are_refused_first(options, message, images):
    with pytest.raises(fi.UserError, match=message):
        fi.generative_metrics(images[:8], **{"reference": images, "weights": "none"} | options)
