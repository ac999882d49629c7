"""Every input counts as it was when it was handed over, and no output is silently NaN."""

import io
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageSequence

import flax_inception as fi
from flax_inception.inference import snapshots
from flax_inception.inference.inputs import as_calibration, as_source
from tests.inference.small_models import small_model

FRAMES = np.random.default_rng(0).integers(256, size=(3, 16, 20, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model():
    return small_model()


def pixels(source):
    return np.stack([source.picture(index) for index in range(len(source))])


def encoded(frame, format="BMP", **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, format, **options)
    return file.getvalue()


def one_array():
    array = np.empty_like(FRAMES[0])
    for array[:] in FRAMES:
        yield array


def one_view():
    return map(memoryview, one_array())


def one_tensor():
    return map(pytest.importorskip("torch").from_numpy, one_array())


def one_image():
    image = Image.new("RGB", (20, 16))
    for frame in FRAMES:
        image.frombytes(frame.tobytes())
        yield image


def one_bytearray():
    buffer = bytearray()
    for buffer[:] in map(encoded, FRAMES):
        yield buffer


def one_flat_view():
    view = memoryview(bytearray(len(encoded(FRAMES[0]))))
    for view[:] in map(encoded, FRAMES):
        yield view


def one_file():
    file = io.BytesIO()
    for frame in FRAMES:
        file.seek(0)
        file.write(encoded(frame))
        file.seek(0)
        yield file


def lazy_images_of_one_file():
    for file in one_file():
        with Image.open(file) as image:
            yield image


def pages(format="TIFF"):
    rest = [Image.fromarray(frame) for frame in FRAMES[1:]]
    contents = encoded(FRAMES[0], format, save_all=True, append_images=rest, lossless=True)
    with Image.open(io.BytesIO(contents)) as image:
        yield from ImageSequence.Iterator(image)


@pytest.mark.parametrize(
    "frames",
    [
        one_array,
        one_view,
        one_tensor,
        one_image,
        one_bytearray,
        one_flat_view,
        one_file,
        lazy_images_of_one_file,
        pages,
        lambda: pages("PNG"),
        lambda: pages("WEBP"),
    ],
)
def test_a_generator_may_refill_one_object(frames):
    np.testing.assert_array_equal(pixels(as_source(frames())), FRAMES)


def test_a_generator_that_rewrites_one_file_is_refused(tmp_path):
    def paths():
        for number, frame in enumerate(FRAMES):
            Image.fromarray(frame[number:]).save(tmp_path / "frame.bmp")
            yield tmp_path / "frame.bmp"

    with pytest.raises(fi.UserError, match=r"frame\.bmp was rewritten.*bytes"):
        as_source(paths())
    assert len(as_source(iter([tmp_path / "frame.bmp"] * 2))) == 2


@pytest.mark.parametrize("limit", [0, 2**20])
def test_a_memory_map_may_be_refilled(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(snapshots, "MAX_MAP_BYTES", limit)
    mapped = np.memmap(tmp_path / "frames", np.uint8, "w+", shape=FRAMES.shape)
    mapped[:] = FRAMES
    source = as_source(mapped)
    mapped[:] = 0
    np.testing.assert_array_equal(pixels(source), FRAMES)


def test_lazy_images_are_decoded_only_in_their_turn(monkeypatch):
    images = [Image.open(io.BytesIO(encoded(frame, "PNG"))) for frame in FRAMES]
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded"))
        source = as_source(images)
    np.testing.assert_array_equal(pixels(source), FRAMES)
    np.testing.assert_array_equal(np.stack(images), FRAMES)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_copy_is_turned_upright_once(format, loaded):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.open(io.BytesIO(encoded(FRAMES[0], format, exif=exif, lossless=True)))
    if loaded:
        image.load()
    np.testing.assert_array_equal(pixels(as_source(image))[0], np.rot90(FRAMES[0], -1))


def test_a_copy_of_a_deep_page_keeps_its_declared_range():
    values = np.arange(0, 4096, 16, np.uint16).reshape(16, 16)
    image = Image.open(io.BytesIO(encoded(values, "TIFF", tiffinfo={281: 4095})))  # MaxSampleValue
    image.load()
    source = as_source(image)
    image.close()
    np.testing.assert_allclose(pixels(source)[0], values * (255 / 4095), atol=0.5)


def test_a_closed_image_is_unreadable_in_its_turn():
    closed = Image.open(io.BytesIO(encoded(FRAMES[0])))
    closed.close()
    source = as_source([closed, FRAMES[1]])
    np.testing.assert_array_equal(source.picture(1), FRAMES[1])
    with pytest.raises(fi.UnreadableImage, match="closed"):
        source.picture(0)


@pytest.mark.parametrize("container", [np.array, lambda frames: list(frames.copy())])
def test_inputs_may_change_before_the_first_result_is_taken(model, container):
    frames = container(FRAMES)
    results, batches = model.predict_each(frames), model.stream("logits", frames)
    frames[0][:], frames[1] = 0, FRAMES[2]
    assert [predictions for _, predictions in results] == model.predict(FRAMES)
    np.testing.assert_array_equal(next(batches).values[:, 0], model.logits(FRAMES))


def test_calibration_inputs_are_kept_as_they_were(model):
    batch = model.preprocess(FRAMES)
    kept, source = as_calibration(batch), as_calibration(one_array())
    batch[:] = 0
    np.testing.assert_array_equal(kept, model.preprocess(FRAMES))
    np.testing.assert_array_equal(pixels(source), FRAMES)


@pytest.mark.parametrize("view", [np.asarray, jax.device_put], ids=["NumPy", "JAX"])
def test_a_batch_may_be_refilled_as_soon_as_the_call_returns(model, view):
    run, values = model.compile(), np.tile(model.preprocess(FRAMES[:2]), (8, 1, 1, 1))
    expected = np.asarray(run(values))
    memory = np.empty(values.size + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :]  # JAX then shares it
    batch, results = aligned[: values.size].reshape(values.shape), []
    for _ in range(50):
        batch[:] = values
        results.append(run(view(batch)))
        batch[:] = 0
    np.testing.assert_array_equal(results, [expected] * 50)


def test_damaged_weights_give_no_numbers(model):
    damaged = replace(model, variables=jax.tree.map(lambda x: x * np.nan, model.variables))
    for call in (
        damaged.embed,
        damaged.logits,
        damaged.predict,
        lambda images: fi.activation_maps(damaged, images, [0, 0, 0]),
    ):
        with pytest.raises(fi.UserError, match="not finite"):
            call(FRAMES)
