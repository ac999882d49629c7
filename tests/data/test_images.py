import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from flax_inception.data.images import UnreadableImage, decode
from flax_inception.data.preprocessing import Preprocessing
from tests.data.pictures import photo

crop = Preprocessing(32).crop


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(kind, orientation):
    file = saved(photo(), kind, exif=oriented(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert expected.size == ((40, 60) if orientation >= 5 else (60, 40))
    np.testing.assert_array_equal(decode(file), expected)
    np.testing.assert_array_equal(decode(Image.open(io.BytesIO(file))), expected)


def test_a_sideways_phone_photo_gives_the_upright_ones_crop():
    file = saved(photo().transpose(Image.Transpose.ROTATE_90), exif=oriented(6))
    np.testing.assert_array_equal(crop(file), crop(photo()))


def test_damaged_exif_does_not_spoil_the_photo():
    file = saved(photo(), "JPEG", exif=b"Exif\0\0garbage here")
    np.testing.assert_array_equal(crop(file), crop(saved(photo(), "JPEG")))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[("RGB", kind) for kind in ("PNG", "WEBP", "TIFF", "BMP", "PPM")],
        *[(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA")],
        ("P", "GIF"),
        ("CMYK", "TIFF"),
    ],
)
def test_every_mode_and_format_gives_the_plain_pictures_crop(tmp_path, mode, kind):
    image = photo().convert(mode)
    path = tmp_path / "named wrongly.JPG"
    path.write_bytes(saved(image, kind, lossless=True))
    np.testing.assert_array_equal(crop(path), crop(np.asarray(image.convert("RGB"))))


def test_a_cmyk_jpeg_is_not_inverted():
    file = saved(photo().convert("CMYK"), "JPEG", quality=98)
    np.testing.assert_allclose(crop(file).astype(int), crop(photo()), atol=4)


@pytest.mark.parametrize("palette", [False, True])
def test_transparent_pixels_are_white_whatever_lies_under_them(palette):
    image = photo().convert("P") if palette else photo().convert("RGBA")
    expected = np.array(image.convert("RGB"))
    if palette:
        hidden = image.getpixel((0, 0))
        expected[np.asarray(image) == hidden] = 255
        file = saved(image, transparency=hidden)
    else:
        image.paste((9, 200, 9, 0), (0, 0, 20, 40))
        expected[:, :20] = 255
        file = saved(image)
    np.testing.assert_array_equal(decode(file), expected)


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        *[("<u2", 65535, kind) for kind in ("PNG", "TIFF", "PPM")],
        (">u2", 65535, "TIFF"),
        ("<i4", 255, "TIFF"),
        ("<f4", 1, "TIFF"),
    ],
)
def test_deep_images_are_scaled_not_clipped(dtype, white, kind):
    grey = np.asarray(photo().convert("L"))
    deep = Image.fromarray((grey * (white / 255)).astype(dtype))
    np.testing.assert_array_equal(decode(saved(deep, kind)), grey)


def claiming(side):
    """A tiny PNG whose header claims `side` by `side` pixels."""
    file = saved(photo())
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not one of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not one of JPEG"),
        (saved(photo(300, 300), "JPEG")[:2000], "truncated"),
        (saved(photo(300, 300))[:2000], "truncated"),
        (claiming(100_000), "exceeds limit"),
        (saved(Image.new("F", (4, 4), -3.0), "TIFF"), "run from -3"),
    ],
    ids=["empty", "html", "postscript", "half a JPEG", "half a PNG", "bomb", "negative"],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(UnreadableImage, match=cause):
        decode(content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
def test_random_damage_gives_a_crop_or_the_one_error(kind):
    rng, refused = np.random.default_rng(0), 0
    whole = np.frombuffer(saved(photo(), kind), np.uint8)
    for _ in range(40):
        file = whole[: rng.choice([len(whole), rng.integers(30, len(whole))])].copy()
        file[rng.integers(26, len(file), size=3)] = rng.integers(256, size=3)
        try:
            assert crop(file.tobytes()).shape == (32, 32, 3)
        except UnreadableImage:
            refused += 1
    assert refused
