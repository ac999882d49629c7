import io
from dataclasses import replace

import jax
import numpy as np
import pytest
import tifffile
from PIL import Image

from flax_inception.data.augmentation import PAPER, Augmentation, draw
from flax_inception.data.crops import crops
from flax_inception.data.images import UnreadableImage
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.errors import UserError
from tests.data.pictures import photo, saved

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def noise(width, height):
    rng = np.random.default_rng(width * height)
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    "ours",
    [
        Preprocessing(299, 0.875, "bicubic"),
        Preprocessing(299, 0.8975, "bicubic"),
        Preprocessing(224, 0.875, "bilinear", **IMAGENET),
    ],
)
def test_it_equals_timm_bit_for_bit(ours, tmp_path):
    timm = pytest.importorskip("timm")
    theirs = timm.data.create_transform(
        ours.size,
        crop_pct=ours.crop_fraction,
        interpolation=ours.interpolation,
        mean=ours.mean,
        std=ours.std,
    )
    for size in [*np.random.default_rng(0).integers(50, 700, (12, 2)).tolist(), (2300, 1700)]:
        noise(*size).save(path := tmp_path / "photo.jpg")
        expected = theirs(Image.open(path)).permute(1, 2, 0).numpy()
        np.testing.assert_array_equal(ours.normalise(ours.crop(path)), expected)


def test_a_large_sideways_photo_is_decoded_smaller_to_nearly_the_same_crop(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(2800, 2000).save(path := tmp_path / "large.jpg", exif=exif)
    preprocessing = Preprocessing(224)
    difference = preprocessing.crop(path).astype(int) - preprocessing.crop(Image.open(path))
    assert 0 < np.abs(difference).max() <= 3


def test_a_thin_strip_is_not_blown_up():
    strip = np.zeros((1, 3_000_000), np.uint8)  # resized whole, it would take 200 GB
    strip[:, 1_499_990:1_500_010] = 77
    np.testing.assert_array_equal(Preprocessing(224).crop(strip), np.full((224, 224, 3), 77))


def test_normalising_puts_blue_first_and_is_the_same_under_jit():
    caffe = Preprocessing(2, mean=(104 / 255, 117 / 255, 128 / 255), std=(1 / 255,) * 3, bgr=True)
    images = np.tile(np.uint8([10, 20, 30]), (1, 2, 2, 1))
    for normalise in (caffe.normalise, jax.jit(caffe.normalise)):
        assert normalise(images).dtype == np.float32
        np.testing.assert_allclose(normalise(images)[0, 1, 1], [-74, -97, -118], rtol=1e-6)


@pytest.mark.parametrize("size", [(61, 40), (40, 77), (36, 36)])
def test_ten_crops_are_torchvisions(size):
    transforms = pytest.importorskip("torchvision.transforms")
    resized = transforms.Resize(36)(noise(*size))
    five = [np.asarray(view) for view in transforms.FiveCrop(32)(resized)]
    expected = five + [view[:, ::-1] for view in five]
    np.testing.assert_array_equal(crops(noise(*size), Preprocessing(32), 10), expected)


@pytest.mark.parametrize("portrait", [False, True])
def test_144_crops_lie_where_the_paper_says(portrait):
    # Red and green tell a pixel's place along the long and the short side of a 2:1 picture.
    long, short = np.meshgrid(np.linspace(0, 255, 1024), np.linspace(0, 255, 512))
    picture = np.stack([long, short, 0 * long], -1).round().astype(np.uint8)
    views = crops(picture.swapaxes(0, 1) if portrait else picture, Preprocessing(224), 144)
    np.testing.assert_array_equal(views[72:], views[:72, :, ::-1])

    expected = []
    for scale in (256, 288, 320, 352):
        part = 224 / scale
        corners = [(0, 0), (1, 0), (0, 1), (1, 1), (0.5, 0.5)]
        corners = [corner[::-1] if portrait else corner for corner in corners]
        boxes = [(x * (1 - part), y * (1 - part), part) for x, y in corners] + [(0, 0, 1)]
        for square in (0, 0.5, 1):
            expected += [((square + x) / 2, y, (square + x + s) / 2, y + s) for x, y, s in boxes]
    found = np.concatenate([views[:72, 0, 0, :2], views[:72, -1, -1, :2]], axis=1) / 255
    np.testing.assert_allclose(found, expected, atol=0.006)


def test_another_number_of_crops_is_refused():
    with pytest.raises(UserError, match="1, 10 or 144, not 5"):
        crops(photo(), Preprocessing(32), 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": (224, 224)}, "size must be a whole number"),
        ({"crop_fraction": 0}, "above 0 and at most 1, not 0"),
        ({"crop_fraction": 87.5}, "above 0 and at most 1, not 87.5"),
        ({"interpolation": "cubic"}, "bicubic.*not 'cubic'"),
        ({"mean": (0.5,)}, "a number for each channel"),
        ({"mean": 0.5, "std": 0.5}, "a number for each channel"),
        ({"std": (1, 0, 1)}, "std must be above 0"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        Preprocessing(**{"size": 32} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": True},
        {"crop_fraction": "0.9"},
        {"crop_fraction": True},
        {"mean": "0.5"},
        {"mean": (0.5, np.nan, 0.5)},
        {"std": (True, True, True)},
        {"bgr": "no"},
        {"white": np.inf},
        {"white": 0},
        {"flip": "no"},
        {"shift": 1.5},
        {"erase": True},
        {"max_aspect": np.nan},
    ],
    ids=str,
)
def test_a_setting_of_the_wrong_type_is_refused(settings):
    (name,) = settings
    made = Augmentation() if hasattr(Augmentation, name) else Preprocessing(32)
    with pytest.raises(UserError, match=f"{name} must"):
        replace(made, **settings)


def test_settings_are_kept_as_they_were_handed_over():
    mean, std = np.array([0.25]), [np.float32(0.5)]
    made = Preprocessing(np.int64(8), mean=mean, std=std, bgr=np.False_, white=np.uint16(4095))
    mean[0] = std[0] = 9
    assert repr(made) == repr(Preprocessing(8, mean=(0.25,), std=(0.5,), white=4095.0))
    assert repr(Augmentation(flip=np.True_, shift=np.int8(2))) == repr(
        Augmentation(flip=True, shift=2)
    )


@pytest.mark.parametrize("channels", [2, 4, 6])
def test_channels_that_are_data_are_each_treated_as_grey(channels):
    grey, data = (Preprocessing(16, mean=[0.5] * n, std=[0.5] * n) for n in (1, channels))
    bands = [np.asarray(photo(seed=seed).convert("L")) for seed in range(channels)]
    array, file = np.dstack(bands), io.BytesIO()
    tifffile.imwrite(file, np.stack(bands), photometric="minisblack", planarconfig="separate")
    pictures = [array, file.getvalue()]
    if channels < 5:
        pictures += [Image.fromarray(array), saved(Image.fromarray(array))]
    expected = np.concatenate([crops(band, grey, 10) for band in bands], -1)
    for picture in pictures:
        np.testing.assert_array_equal(crops(picture, data, 10), expected)

    draws, geometric = draw(0, 0, 1)[0], replace(PAPER, photometric=0)
    expected = np.dstack([geometric.crop(band, grey, draws) for band in bands])
    np.testing.assert_allclose(geometric.crop(array, data, draws).astype(int), expected, atol=1)
    assert PAPER.crop(array, data, draws).shape == data.shape
    with pytest.raises(UnreadableImage, match=f"takes {channels} channels, but it has 3"):
        data.crop(photo())
    with pytest.raises(UnreadableImage, match="has 6 channels"):
        grey.crop(np.zeros((9, 9, 6), np.uint8))
