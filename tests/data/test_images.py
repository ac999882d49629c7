import io
import os
import socket
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from flax_inception.data.images import UnreadableImage, decode
from flax_inception.data.preprocessing import Preprocessing
from tests.data.pictures import photo, png_chunk, saved

crop = Preprocessing(32).crop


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


@pytest.mark.parametrize("name", ["sideways.heic", "10-bit.heic"])
def test_heic_is_upright_and_scaled(name):
    path = Path(__file__).parent / "files" / name
    assert np.abs(np.asarray(decode(path), int) - photo(96, 64)).mean() < 2
    with pytest.raises(UnreadableImage):
        decode(path.read_bytes()[:-300])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_needs_all_its_scans_but_no_end_marker(options):
    whole = saved(photo(90, 70), "JPEG", quality=95, exif=oriented(6), **options)
    noise = bytes(16) + np.random.default_rng(0).bytes(20_000)
    for trailer in (b"", b"\0\0\1\nImage_UTC_Data", noise, whole):
        np.testing.assert_array_equal(decode(whole[:-2] + trailer), decode(whole))
    markers = [i for i in range(len(whole) - 2) if whole[i] == 0xFF and whole[i + 1]]
    for end in [*markers[1:], *range(700, len(whole) - 40, 97)]:
        with pytest.raises(UnreadableImage):
            decode(whole[:end])
    if "restart_marker_rows" not in options:  # or libjpeg finds its own way through the noise
        with pytest.raises(UnreadableImage, match="truncated"):
            decode(whole[: len(whole) // 2] + noise)


@pytest.mark.parametrize(
    "segments",
    [
        [(0xE1, b"http://ns.adobe.com/xmp/extension/\0" + bytes(65_000))] * 80,
        [(0xE2, b"MPF\0II*\0broken")],
        [(0xE2, b"ICC_PROFILE\0")],
        [(0xED, b"Photoshop 3.0\08BIM\4\4")],
    ],
    ids=["large XMP", "MPO", "ICC", "Photoshop"],
)
def test_a_jpegs_metadata_does_not_spoil_it(segments):
    file = saved(photo(), "JPEG", exif=oriented(6))
    extra = b"".join(bytes([255, k]) + (len(b) + 2).to_bytes(2) + b for k, b in segments)
    np.testing.assert_array_equal(decode(file[:2] + extra + file[2:]), decode(file))


def test_an_mpo_gives_its_first_picture():
    file = saved(photo(), "MPO", save_all=True, append_images=[photo(seed=1)])
    np.testing.assert_array_equal(decode(file), decode(saved(photo(), "JPEG")))


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
def test_a_pngs_metadata_does_not_spoil_it(place):
    large = zlib.compress(b'<x tiff:Orientation="3"/>' + bytes(3_000_000))
    extra = png_chunk(b"zTXt", b"Comment\0\0" + large) + png_chunk(b"iCCP", b"p\0\0" + large)
    extra += png_chunk(b"pHYs", bytes(9))[:-1] + b"?" + png_chunk(b"sRGB", b"")
    extra += png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + large)
    file = saved(photo().rotate(180))
    np.testing.assert_array_equal(decode(file[:place] + extra + file[place:]), photo())


def test_pipes_and_devices_never_hang(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe.jpg")
    Path("device.jpg").symlink_to(os.devnull)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.jpg")
    for name in ("pipe.jpg", "device.jpg", "socket.jpg"):
        with pytest.raises(UnreadableImage, match="not a file"):
            decode(name)
    os.mkfifo("unwritten")
    with pytest.raises(UnreadableImage, match="empty"):
        decode("unwritten")


def test_a_shells_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, saved(photo()))
    os.close(writer)
    np.testing.assert_array_equal(decode(f"/dev/fd/{reader}"), photo())
    os.close(reader)
