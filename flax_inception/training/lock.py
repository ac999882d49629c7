"""One job at a time in a run folder: a file lock on a disk, and a lease in a bucket."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import filelock
from etils import epath

from ..errors import UserError
from ..weights import storage

LOCK, LEASE = ".lock", ".lease"
HEARTBEAT_SECONDS, LEASE_SECONDS = 3.0, 20.0


def locked(folder: epath.Path) -> AbstractContextManager[Any]:
    """Keep other jobs out of `folder` until the block or this process ends."""
    if not storage.is_local(folder):
        return _leased(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:  # The system lets go of the lock when the process ends, however it ends.
        return filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise _taken(folder) from None


class Lease:
    """An object that names its holder, who keeps rewriting it. Every write is a compare-and-swap.

    Whoever sees it unchanged for `LEASE_SECONDS` may take it, so clocks need not agree.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder, self._store = folder, storage.objects(folder)
        self._holder, self._mutex = uuid.uuid4().hex.encode(), threading.Lock()
        self._renewed = (0.0, 0.0)

    def acquire(self) -> None:
        seen = first = self._read()
        deadline = time.monotonic() + LEASE_SECONDS
        while seen.value and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 3)
            seen = self._read()
            if seen.value and seen.stamp.generation != first.stamp.generation:
                raise _taken(self.folder)
        # Without the permission to delete, a run would fail only at its first save.
        self._store.write(f"{LEASE}-{self._holder.decode()}", None).result()
        if not self._swap(seen):
            raise _taken(self.folder)

    def renew(self) -> None:
        with self._mutex:
            seen = self._read()
            if not (seen.value.startswith(self._holder) and self._swap(seen)):
                self._renewed = (-LEASE_SECONDS, 0.0)
                raise UserError(
                    f"Another job has taken over {self.folder}, since this one was out of touch "
                    f"for {LEASE_SECONDS:.0f} seconds. This one stops, and writes nothing more."
                )

    def check(self) -> None:
        """Raise unless the lease is ours, with half of its time to spare."""
        if max(now - then for now, then in zip(_clocks(), self._renewed, strict=True)) > (
            LEASE_SECONDS / 2
        ):
            self.renew()

    def release(self) -> None:
        with self._mutex:
            if (seen := self._read()).value.startswith(self._holder):
                self._store.write(LEASE, None, if_equal=seen.stamp.generation).result()

    def _read(self) -> Any:
        return self._store.read(LEASE).result()

    def _swap(self, seen: Any) -> bool:
        started, content = _clocks(), self._holder + b" " + uuid.uuid4().hex.encode()
        self._store.write(LEASE, content, if_equal=seen.stamp.generation).result()
        # Read it back: a write that was sent twice fails the second time.
        if won := self._read().value == content:
            self._renewed = started
        return won


@contextmanager
def _leased(folder: epath.Path) -> Iterator[None]:
    lease, ended = Lease(folder), threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, ValueError):  # `check` reports it, before the next write
                lease.renew()

    lease.acquire()
    threading.Thread(target=beat, name="lease", daemon=True).start()
    storage.guards[folder] = lease.check
    try:
        yield
    finally:
        ended.set()
        storage.guards.pop(folder, None)
        with suppress(OSError, ValueError):  # it then expires
            lease.release()


def _clocks() -> tuple[float, float]:
    """The first stands still while a machine is suspended, and the second may be set back."""
    return time.monotonic(), time.time()


def _taken(folder: epath.Path) -> UserError:
    return UserError(
        f"Another process is training in {folder}. Wait for it, or choose another --out."
    )
