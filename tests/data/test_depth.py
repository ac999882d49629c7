import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from flax_inception.data.images import UnreadableImage, decode
from flax_inception.data.preprocessing import Preprocessing
from tests.data.pictures import photo, png_chunk, saved

RGB = np.asarray(photo())
GREY = np.asarray(photo().convert("L"))
both = pytest.mark.parametrize("picture", [GREY, RGB], ids=["grey", "RGB"])


def deep(picture, white, dtype="u2", black=0):
    values = black + picture / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def tiff(values, tags=(), **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    extra = [(code, kind, 1, value) for code, kind, value in tags]
    tifffile.imwrite(file := io.BytesIO(), values, extratags=extra, **options)
    return file.getvalue()


def png(values, extra=b""):
    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = png_chunk(b"IHDR", header), extra, png_chunk(b"IDAT", rows), png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def pnm(values, maxval=65535, plain=False):
    kind = (2 if plain else 5) + (values.ndim == 3)
    body = " ".join(map(str, values.flat)).encode() if plain else values.astype(">u2").tobytes()
    return b"P%d\n# note\n%d %d\n%d\n" % (kind, *values.shape[1::-1], maxval) + body


def jp2(values, bits=16):
    return imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=bits)


def assert_reads(file, expected, **options):
    np.testing.assert_array_equal(decode(file, **options), expected)


@both
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_declared_depth_is_used_however_dark_the_picture(picture, bits):
    white, channels = 2**bits - 1, np.atleast_3d(picture).shape[2]
    significant = png_chunk(b"sBIT", bytes([bits] * channels))
    for shown in (picture, picture // 20):
        values = deep(shown, white)
        assert_reads(tiff(values, [(281, "H", white)]), shown)
        assert_reads(png(values, significant), shown)
        assert_reads(png(deep(values / white * 255, 65535), significant), shown)
        assert_reads(pnm(values, white), shown)
        assert_reads(pnm(values, white, plain=True), shown)
        assert_reads(jp2(values, bits), shown)
        assert_reads(packed_tiff(values, bits), shown)


def packed_tiff(values, bits):
    """tifffile writes the rows as bytes, and then gets the true width and depth."""
    stream = (values[..., None] >> np.arange(bits)[::-1] & 1).reshape(len(values), -1)
    channels = np.atleast_3d(values).shape[2]
    rows = np.packbits(stream.astype(np.uint8), axis=1)
    file = io.BytesIO(tiff(rows.reshape(len(rows), -1, channels).squeeze(), metadata=None))
    tags = tifffile.TiffFile(file).pages.first.tags
    tags["ImageWidth"].overwrite(values.shape[1])
    tags["BitsPerSample"].overwrite((bits,) * channels)
    return file.getvalue()


@both
@pytest.mark.parametrize("write", [tiff, png, pnm, jp2])
def test_sixteen_bits_are_full_range_or_refused_until_white_is_stated(picture, write):
    for shown in (picture, picture // 20, picture * 0):
        assert_reads(write(deep(shown, 65535)), shown)
    for white in (1023, 4095, 16383):
        values, expected = deep(picture, white), picture.copy()
        values[3, 4], expected[3, 4] = 65535, 255  # a hot pixel
        with pytest.raises(UnreadableImage, match=r"bits.*--white or Preprocessing\(white=\)"):
            decode(write(values))
        np.testing.assert_array_equal(Preprocessing(8, white=white).decode(write(values)), expected)
    assert_reads(saved(photo()), RGB, white=4095)


@both
@pytest.mark.parametrize(
    ("stray", "shown"), [(1.02, 255), (3e4, 255), (np.inf, 255), (-7, 0), (np.nan, 0)]
)
def test_one_stray_float_does_not_change_the_others(picture, stray, shown):
    values, expected = deep(picture, 1, "f4"), picture.copy()
    values[3, 4], expected[3, 4] = stray, shown
    assert_reads(tiff(values), expected)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("f4", 0, 255), ("f8", -1, 1), ("i4", 0, 255), ("i2", -1000, 3000)],
)
def test_other_ranges_must_be_declared(dtype, black, white):
    values = deep(GREY, white, dtype, black)
    with pytest.raises(UnreadableImage, match="--white"):
        decode(tiff(values))
    assert_reads(tiff(values, [(340, "d", black), (341, "d", white)]), GREY)


@pytest.mark.parametrize("extremes", [(3598, 65535), (0, 65535), (0.05, 0.9)])
def test_imagemagicks_floats_run_from_0_to_1_whatever_extremes_it_declares(extremes):
    assert_reads(tiff(deep(RGB, 1, "f4"), [(340, "d", extremes[0]), (341, "d", extremes[1])]), RGB)


def test_a_range_that_the_pixels_contradict_is_not_used():
    assert_reads(tiff(deep(GREY, 65535), [(281, "H", 255)]), GREY)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4"])
def test_integers_may_fill_any_type(dtype):
    limits = np.iinfo(dtype)
    assert_reads(tiff(deep(GREY, limits.max, dtype, limits.min)), GREY)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f2", 1), ("f8", 1)])
@pytest.mark.parametrize(
    "options",
    [
        {"planarconfig": "separate"},
        {"tile": (16, 16), "compression": "zstd"},
        {"bigtiff": True, "byteorder": ">"},
        {"compression": "lzw", "predictor": True},
        {"photometric": "minisblack", "planarconfig": "contig"},
    ],
    ids=str,
)
def test_every_tiff_layout_is_read(dtype, white, options):
    values = deep(RGB, white, dtype)
    planar = options.get("planarconfig") == "separate"
    file = tiff(np.moveaxis(values, -1, 0) if planar else values, **options)
    assert_reads(file, RGB)
    with pytest.raises(UnreadableImage):
        decode(file[: len(file) // 2])


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_grey_tiff_on_its_side_with_white_at_zero(tmp_path, dtype, white):
    values = deep(np.rot90(255 - GREY), white, dtype)
    file = tiff(values, [(274, "H", 6)], photometric="miniswhite")
    (path := tmp_path / "scan.tif").write_bytes(file)
    (loaded := Image.open(io.BytesIO(file))).load()
    with Image.open(path) as lazy:
        for picture in (path, file, lazy, lazy, loaded):
            assert_reads(picture, GREY)


@pytest.mark.parametrize(
    ("mode", "compression"), [("1", "group4"), ("P", "tiff_lzw"), ("RGB", "jpeg"), ("LA", None)]
)
def test_faxes_palettes_and_jpeg_in_a_tiff(mode, compression):
    file = saved(photo().convert(mode), "TIFF", compression=compression, tiffinfo={274: 8})
    assert_reads(file, Image.open(io.BytesIO(file)).convert("RGB"))


@both
@pytest.mark.parametrize("white", [65535, 4095])
def test_deep_transparency_is_shown_on_white(picture, white):
    alpha, expected = np.full(GREY.shape, 65535), np.atleast_3d(picture) * np.ones(3, np.uint8)
    alpha[:9], expected[:9] = 0, 255
    values = np.dstack([deep(picture, white), alpha]).astype("u2")
    kind = "rgb" if picture.ndim == 3 else "minisblack"
    for file in (png(values), tiff(values, photometric=kind, extrasamples=["unassalpha"])):
        assert_reads(file, expected, white=white)


@both
def test_deep_avif_is_scaled(picture):
    file = imagecodecs.avif_encode(deep(picture, 1023), level=100, bitspersample=10, speed=10)
    assert np.abs(np.atleast_3d(decode(file)).astype(int) - np.atleast_3d(picture)).max() <= 1


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_a_microscopes_channels_each_have_a_page(flavour):
    def stack(planes, axes):
        return tiff(planes, photometric="minisblack", metadata={"axes": axes}, **{flavour: True})

    planes = np.moveaxis(RGB, -1, 0)
    np.testing.assert_array_equal(decode(stack(planes, "CYX")), RGB)
    np.testing.assert_array_equal(decode(stack(np.stack([planes, ~planes]), "ZCYX")), RGB)
    np.testing.assert_array_equal(decode(stack(planes, "ZYX")), planes[0])
    four = Preprocessing(8, mean=(0.5,) * 4, std=(0.5,) * 4)
    bands = four.decode(stack(np.stack([*planes, GREY]), "CYX"))
    np.testing.assert_array_equal(bands, np.dstack([RGB, GREY]))


def test_ome_declares_its_significant_bits():
    file = tiff(deep(GREY, 4095), ome=True, metadata={"SignificantBits": 12})
    np.testing.assert_array_equal(decode(file), GREY)


@pytest.mark.parametrize("options", [{}, {"compression": "jpeg"}])
def test_a_tiffs_thumbnail_is_not_its_picture(options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB, **options)
    assert decode(file.getvalue()).size == photo().size
