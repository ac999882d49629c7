"""Decoding in Grain's worker processes."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from jupyter_client.manager import run_kernel

from flax_inception.data import batches, workers
from flax_inception.data.augmentation import PAPER
from flax_inception.data.batches import eval_batches, train_batches
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.data.sources import Pictures, Subset
from flax_inception.errors import UserError
from flax_inception.weights import checkpoints, storage
from tests.data.pictures import fill, numbered
from tests.training.toys import has_logged, wait_until, write_pictures

pytestmark = pytest.mark.skipif(not workers.can_start(), reason="workers need Linux")
ROOT, SMALL = Path(__file__).parents[2], Preprocessing(16)

# It has no `__main__` guard, defines its source's class, and leaves the stream open.
SCRIPT = """
import multiprocessing, sys
import numpy as np
from flax_inception.data.augmentation import Augmentation
from flax_inception.data.batches import train_batches
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.data.sources import Pictures

class Backends(Pictures):
    in_memory = False

    def __getitem__(self, index):
        from jax._src.xla_bridge import backends_are_initialized
        return self.pictures[index], 7 + backends_are_initialized()

print("started")
source = Backends([np.zeros((4, 4, 3), np.uint8)] * 3)
stream = train_batches(source, Preprocessing(4), Augmentation(), 2, 0)
print(next(stream).labels, len(multiprocessing.active_children()), flush=True)
"""


@pytest.fixture
def photos(tmp_path):
    """Eleven files, of which number 3 is damaged."""
    paths = fill(tmp_path, [f"{number}.png" for number in range(11)])
    paths[3].write_bytes(b"")
    return Pictures(paths, range(11))


@pytest.fixture
def one_worker(monkeypatch):
    monkeypatch.setenv("FLAX_INCEPTION_WORKERS", "1")


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes)


def shared_memory(process):
    """The inodes in /dev/shm that the process has mapped, with their sizes."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "/dev/shm/" in line}
    return {f.inode(): f.stat().st_size for f in os.scandir("/dev/shm") if f.inode() in inodes}


def assert_nothing_is_left(process, mapped):
    """Workers and Python's resource tracker hold the pipes, which close with the last of them."""
    _, errors = process.communicate(timeout=120)
    assert mapped and not set(mapped) & {file.inode() for file in os.scandir("/dev/shm")}
    assert "Traceback" not in errors and "Warning" not in errors
    return errors


def test_a_long_stream_moves_to_workers_and_stays_the_same(photos, monkeypatch):
    arguments = Subset(photos, np.arange(11)), SMALL, PAPER, 10, 7, 3, 1, 2
    expected = list(islice(train_batches(*arguments), 40))
    monkeypatch.setattr(batches, "cores", lambda: 8)
    monkeypatch.setattr(batches, "IMAGES_BEFORE_WORKERS", 12)
    monkeypatch.setattr(batches, "WORKER_PIECE_PIXELS", 2 * 16 * 16)
    found, processes = [], []
    with closing(train_batches(*arguments)) as stream:
        for batch in islice(stream, 40):
            found.append(batch)
            processes.append(len(multiprocessing.active_children()))
            time.sleep(0.02)  # so that the workers get as far ahead as they can
    np.testing.assert_equal(found, expected)
    assert any(batch.unreadable for batch in found[3:])
    assert processes == [0] * 3 + [2] * 37 and not multiprocessing.active_children()


def test_evaluation_is_the_same_in_workers(photos, monkeypatch):
    expected = list(eval_batches(photos, SMALL, 4, views=10))
    monkeypatch.setenv("FLAX_INCEPTION_WORKERS", "1")
    monkeypatch.setattr(batches, "WORKER_PIECE_PIXELS", 30 * 16 * 16)
    monkeypatch.setattr(batches._Threads, "submit", None)
    np.testing.assert_equal(list(eval_batches(photos, SMALL, 4, views=10)), expected)
    assert not multiprocessing.active_children()


def test_workers_start_only_where_they_pay(photos, monkeypatch):
    monkeypatch.setattr(batches, "Workers", None)
    monkeypatch.setattr(batches, "cores", lambda: 64)
    assert len(list(eval_batches(photos, SMALL, 2))) == 6  # a short stream
    monkeypatch.setattr(batches, "IMAGES_BEFORE_WORKERS", 0)
    next(eval_batches(Pictures(numbered(9)), SMALL, 2))  # images in memory
    monkeypatch.setattr(batches, "cores", lambda: 2)
    next(eval_batches(photos, SMALL, 2))
    monkeypatch.setenv("FLAX_INCEPTION_WORKERS", "many")
    with pytest.raises(UserError, match="number of processes"):
        next(eval_batches(photos, SMALL, 2))


def test_a_workers_refusal_reaches_the_user(photos, one_worker):
    with pytest.raises(UserError, match=r"Hardly any .*3\.png"):
        next(train_batches(Subset(photos, np.array([3])), SMALL, PAPER, 2, 0))
    assert not multiprocessing.active_children()


def test_a_worker_that_is_killed_gets_a_message(photos, one_worker):
    stream = train_batches(photos, SMALL, PAPER, 2, 0)
    next(stream)
    time.sleep(0.3)
    (worker,) = multiprocessing.active_children()
    worker.kill()
    with pytest.raises(UserError, match="FLAX_INCEPTION_WORKERS"):
        list(islice(stream, 100))


def test_a_script_needs_no_main_guard(tmp_path, one_worker):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert start(script).communicate(timeout=120) == ("started\n[7 7] 1\n", "")


def test_a_notebook_works(one_worker, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    printed = io.StringIO()
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(
            SCRIPT + "stream.close()",
            timeout=120,
            output_hook=lambda message: printed.write(message["content"].get("text", "")),
        )
    assert reply["content"]["status"] == "ok" and printed.getvalue() == "started\n[7 7] 1\n"


def test_a_killed_process_leaves_nothing_and_had_no_pixels_in_dev_shm(one_worker):
    process = start("-c", SCRIPT.replace("ing(4)", "ing(1024)") + "import time; time.sleep(120)")
    assert [process.stdout.readline() for _ in range(2)] == ["started\n", "[7 7] 1\n"]
    mapped = shared_memory(process.pid)
    process.kill()
    assert_nothing_is_left(process, mapped)
    assert sum(mapped.values()) < 2**16


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "term"])
def test_a_signal_to_the_process_group_saves_and_leaves_nothing(tmp_path, one_worker, number):
    data, out = write_pictures(tmp_path / "data"), tmp_path / "run"
    flags = "--model=toy --image-size=8 --batch-size=4 --devices=1 --log-every=1 --steps=1000000"
    flags += " --evaluate-every=1000000"
    process = start(
        "-m", "tests.training.toys", "train", *flags.split(), "--data", data, "--out", out
    )
    try:
        wait_until(lambda: has_logged(out, 2), process)
        mapped = shared_memory(process.pid)
        os.killpg(process.pid, number)
        errors = assert_nothing_is_left(process, mapped)
    finally:
        process.kill()
    assert process.returncode == 128 + number
    assert f"saved at step {checkpoints.newest_step(storage.locate(out))}" in errors
