"""Grain's worker processes, for hosts with more cores than one interpreter's threads can use.

Grain's queues carry the labels. The pixels pass through an anonymous file in memory, which the
size of /dev/shm does not limit (Docker's has 64 MB) and which cannot outlive the processes.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from ..errors import UserError

Load = Callable[[int], tuple[np.ndarray, Any]]  # a piece's images, and whatever goes with them
THREADS = 4  # in each worker; with more, they would wait for its GIL
SLOTS = 5  # pieces: one being written, two in Grain's queues, one between those, and one being read

_starting = threading.Lock()
_load: Load  # these two exist only in a worker
_slots: np.ndarray


def can_start() -> bool:
    """Only Linux has such files. A worker of `multiprocessing.Pool` or joblib cannot spawn."""
    method = multiprocessing.get_start_method(allow_none=True) or "spawn"
    return (
        sys.platform == "linux"
        and not sysconfig.get_config_var("Py_GIL_DISABLED")  # threads then scale by themselves
        and not multiprocessing.current_process().daemon
        and method in multiprocessing.get_all_start_methods()
    )


class Workers:
    """`count` processes that take turns to `load` the numbered pieces, of at most `shape`."""

    def __init__(self, load: Load, numbers: range, shape: tuple[int, ...], count: int) -> None:
        self._numbers = numbers
        # The slots, and then `load`: it is pickled once, and may hold a million file names.
        self._file = os.fdopen(os.memfd_create("batches"), "r+b")
        slot = np.dtype([("number", np.int64), ("images", np.uint8, shape)])
        self._file.seek(count * SLOTS * slot.itemsize)
        cloudpickle.dump(load, self._file)
        self._file.flush()
        path = Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")
        self._slots = np.asarray(np.memmap(self._file, slot, "r+", shape=(count, SLOTS)))

        # A thread for each worker takes its pieces in order, and copies them without the GIL.
        self._readers = [ThreadPoolExecutor(1, initializer=_block_signals) for _ in range(count)]
        self._pieces = [iter(_Share(path, slot, numbers, i, count).dataset()) for i in range(count)]
        atexit.register(self.close)
        with _starting, _main_hidden():
            _start_resource_tracker()
            try:  # Grain spawns a worker, in the background, when it is first asked for a piece
                self._first = [self._readers[i].submit(next, self._pieces[i]) for i in range(count)]
                wait(self._first)
            except BaseException:
                self.close()
                raise

    def submit(self, number: int, out: np.ndarray) -> Future[Any]:
        """Have the next piece's images put in `out`."""
        index = self._numbers.index(number) % len(self._readers)
        return self._readers[index].submit(self._receive, index, number, out)

    def close(self) -> None:
        """Stop the workers, and wait until they are gone."""
        if self._file.closed:
            return
        atexit.unregister(self.close)
        for reader in self._readers:
            reader.shutdown(wait=False, cancel_futures=True)

        def stop(index: int) -> None:
            self._readers[index].shutdown()
            self._pieces[index].close()

        indices = range(len(self._pieces))
        try:
            with ThreadPoolExecutor(len(self._readers)) as pool:
                list(pool.map(stop, indices))
        except RuntimeError:  # the interpreter is ending, and starts no more threads
            list(map(stop, indices))
        self._pieces.clear()
        self._file.close()

    def _receive(self, index: int, number: int, out: np.ndarray) -> Any:
        first = number == self._numbers[index]
        try:
            place, rest = self._first[index].result() if first else next(self._pieces[index])
        except RuntimeError as error:
            raise UserError(
                f"A process that decodes images has failed: {error} "
                "If memory ran out, set FLAX_INCEPTION_WORKERS to fewer of them, or to 0."
            ) from error
        slot = self._slots[index, place]
        np.copyto(out, slot["images"][: len(out)])
        assert slot["number"] == number, "Grain read further ahead than it was asked to"
        return rest


@dataclass
class _Share:
    """What one worker does. Grain pickles it, and calls its private methods there."""

    path: Path
    slot: np.dtype
    numbers: range
    index: int
    count: int

    def dataset(self) -> Any:
        import grain

        own = self.numbers[self.index :: self.count]
        threads = grain.ReadOptions(num_threads=THREADS, prefetch_buffer_size=2 * THREADS)
        loaded = grain.MapDataset.range(own.start, own.stop, own.step).map(self._decode)
        pieces = grain.experimental.WithOptionsIterDataset(
            loaded.to_iter_dataset(threads).map(self._store),
            grain.experimental.DatasetOptions(min_shm_size=sys.maxsize),
        )
        # One worker each, since Grain would stop several one after another, for too many seconds.
        options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=1)
        return pieces.mp_prefetch(options, worker_init_fn=self._open)

    def _open(self, *_: int) -> None:
        import cv2

        global _load, _slots
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        cv2.setNumThreads(0)  # the other workers have the other cores
        with self.path.open("r+b") as file:
            slots = np.memmap(file, self.slot, "r+", shape=(self.count, SLOTS))
            file.seek(slots.nbytes)
            _load, _slots = cloudpickle.load(file), np.asarray(slots[self.index])

    def _decode(self, number: int) -> tuple[int, np.ndarray, Any]:
        return number, *_load(number)

    def _store(self, piece: tuple[int, np.ndarray, Any]) -> tuple[int, Any]:
        number, images, rest = piece
        place = self.numbers.index(number) // self.count % SLOTS
        _slots[place]["number"] = number
        _slots[place]["images"][: len(images)] = images
        return place, rest


def _exit_with_parent() -> None:
    """Grain's worker would wait for ever for a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)


@contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned process runs its parent's script again, and with it any unguarded training."""
    main, fileless = sys.modules["__main__"], ModuleType("__main__")
    vars(fileless).update(vars(main), __file__=None, __spec__=None)
    sys.modules["__main__"] = fileless
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _block_signals() -> None:
    """Workers inherit this. A signal to the process group must leave them be until a run saves."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))


def _start_resource_tracker() -> None:
    """It frees the queues' semaphores after a sudden exit, which calls for no warning. Started
    later, it would unblock the signals."""
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()
