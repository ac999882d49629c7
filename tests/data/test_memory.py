import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from flax_inception.data.decoding import render
from flax_inception.data.images import UnreadableImage, decode
from tests.data.pictures import photo, png_chunk, saved

PEAK = """
import sys
from concurrent.futures import ThreadPoolExecutor
from flax_inception.data.preprocessing import Preprocessing

crops = list(ThreadPoolExecutor(3).map(Preprocessing(32).crop, sys.argv[1:] * 3))
assert all(crop.min() == 255 for crop in crops)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_that_decode_huge_pictures_take_turns(tmp_path):
    side = 9600  # 92 MB as Pillow holds it, and enough for its warning
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", side, side, 1, 3),
        b"PLTE": bytes(6),
        b"tRNS": b"\0",
        b"IDAT": zlib.compress(bytes((1 + side // 8) * side)),
    }
    path = tmp_path / "clear.png"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(png_chunk, chunks, chunks.values())))
    done = subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, text=True)
    assert not done.stderr and int(done.stdout) < 400 * 1024


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_tiles_join_to_the_whole_picture(monkeypatch, mode):
    grey = np.asarray(photo(61, 43).convert("L"), "u2")
    file = saved(Image.fromarray(grey * 257) if mode == "I;16" else photo(61, 43).convert(mode))
    whole = decode(file)
    monkeypatch.setattr(render, "TILE", 16)
    np.testing.assert_array_equal(decode(file), whole)
    monkeypatch.setattr(render, "MAX_KEPT", 1000)
    np.testing.assert_array_equal(decode(file, lambda width, height: 3.5), whole.reduce(3))


def test_a_picture_past_the_limit_is_refused_by_its_header():
    with pytest.raises(UnreadableImage, match="1 GiB to decode"):
        decode(b"Pf\n13000 13000\n-1.0\n")
