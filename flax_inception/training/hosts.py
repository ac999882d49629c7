"""Several processes as one job: joining, agreeing, and stopping together."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..errors import UserError


def join(coordinator: str, processes: int | None = None, process_id: int | None = None) -> None:
    """Join a job, before JAX first touches a device.

    `coordinator` is process 0's `HOST:PORT`, or `auto`. Only `auto` lets JAX ask the cluster.
    """
    usual = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    if coordinator == "auto":
        try:
            jax.distributed.initialize(num_processes=processes, process_id=process_id)
        except ValueError as error:
            raise UserError(
                f"JAX found no cluster ({error}) "
                "Give --coordinator HOST:PORT, --processes and --process-id."
            ) from error
    else:
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UserError(f"--coordinator must be HOST:PORT or auto, not {coordinator!r}.")
        if processes is None or process_id is None or not 0 <= process_id < processes:
            raise UserError("--coordinator needs --processes N, and --process-id from 0 to N - 1.")
        if process_id == 0:
            _check_can_listen(host, int(port))
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,  # JAX's default is every interface
        )
    # JAX now swallows SIGTERM, as a notice of preemption. `stop_requests` does that job here.
    signal.signal(signal.SIGTERM, usual)


def _check_can_listen(host: str, port: int) -> None:
    """Where the coordinator cannot listen, JAX crashes the process."""
    causes = []
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            socket.create_server((host.strip("[]"), port), family=family).close()
            return
        except OSError as error:
            causes.append(error.strerror)
    raise UserError(
        f"Process 0 cannot listen on {host}:{port}: {causes[':' in host]}. "
        "--coordinator takes an address of process 0's own machine, and a free port."
    )


def is_first() -> bool:
    """Whether this is the host that writes the logs."""
    return jax.process_index() == 0


def largest(*values: float) -> np.ndarray:
    """The largest of each value over the hosts. It returns when every host has called it."""
    mine = np.array(values, np.float32)
    return multihost_utils.process_allgather(mine).max(0)


def wait_for_all() -> None:
    largest(0)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C in a list, so that training can stop between steps.

    A second Ctrl-C acts at once, as usual. Only the main thread can receive signals.
    """
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, usual.get(signal.SIGINT, signal.SIG_IGN))

    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) or signal.SIG_DFL for n in (signal.SIGINT, signal.SIGTERM)}
    usual = {n: each for n, each in handlers.items() if on_main_thread and each != signal.SIG_IGN}
    try:
        for number in usual:
            signal.signal(number, note)
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
