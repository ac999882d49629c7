import io
import os

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from flax_inception.data import digests
from flax_inception.data.digests import UNKNOWN, digest, file_digests
from flax_inception.data.sources import Pictures
from tests.data.pictures import photo


def saved(kind, orientation=1, seed=0, **options):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = orientation, options.pop("artist", "")
    photo(seed=seed).save(file := io.BytesIO(), kind, exif=exif, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_tags_change_no_digest_but_pixels_and_orientation_do(kind):
    (text := PngImagePlugin.PngInfo()).add_text("Rating", "5")
    tagged = saved(kind, artist="Ann", comment="a cat", xmp=b"<rating/>", pnginfo=text)
    assert tagged != saved(kind) and digest(tagged) == digest(saved(kind))
    assert len({digest(file) for file in (tagged, saved(kind, 6), saved(kind, seed=1))}) == 3


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_file_that_is_cut_short_is_another(kind):
    whole = saved(kind)
    cuts = [digest(whole[:length]) for length in range(1, len(whole) - 20, 7)]
    assert digest(whole) not in cuts and UNKNOWN not in cuts


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Three files whose digests are in the cache, and the names of those that are read again."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    paths, read, usual = [tmp_path / f"{n}.bmp" for n in range(3)], [], digests.file_digest
    for seed, path in enumerate(paths):
        photo(seed=seed).save(path)
    first = file_digests(list(map(str, paths)), tmp_path)
    monkeypatch.setattr(digests, "file_digest", lambda *a: read.append(a[0]) or usual(*a))
    return paths, first, read


def test_one_edited_pixel_shows_even_with_the_old_size_and_date(cached, tmp_path):
    paths, first, read = cached
    before, content = paths[1].stat(), bytearray(paths[1].read_bytes())
    content[len(content) // 3] ^= 1
    while paths[1].stat().st_ctime_ns == before.st_ctime_ns:  # the clock moves in ticks
        paths[1].write_bytes(content)
        os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file_digests(list(map(str, paths)), tmp_path) == first).tolist() == [True, False, True]
    assert read == [str(paths[1])]


def test_a_damaged_cache_is_not_believed(cached, tmp_path):
    paths, first, read = cached
    (file,) = (tmp_path / "cache").rglob("*.npz")
    file.write_bytes(file.read_bytes().replace(first[0].tobytes(), bytes(range(8))))
    np.testing.assert_array_equal(file_digests(list(map(str, paths)), tmp_path), first)
    assert len(read) == 3


def test_what_cannot_be_read_has_no_digest(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    paths = [str(tmp_path / name) for name in ("pipe", "empty", "missing")]
    assert file_digests(paths, tmp_path).tolist() == [UNKNOWN] * 3


def test_a_list_of_pictures_knows_a_path_by_its_files_content(tmp_path):
    (file := tmp_path / "a.pgm").write_bytes(content := b"P5 1 1 255\n!")
    assert Pictures([file, str(file), content]).digests.tolist() == [digest(content)] * 3
