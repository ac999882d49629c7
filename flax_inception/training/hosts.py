"""Several processes as one job: joining, agreeing, and stopping together."""

import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..errors import UserError
from ..runtime.cache import leave_unshared_cache


def join(coordinator: str, processes: int | None = None, process_id: int | None = None) -> None:
    """Join a job, before JAX first touches a device.

    `coordinator` is process 0's `HOST:PORT`, or `auto`. Only `auto` lets JAX ask the cluster.
    """
    usual = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    if coordinator == "auto":
        try:
            jax.distributed.initialize(
                num_processes=processes, process_id=process_id, local_device_ids=_own_gpus()
            )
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
        listen = _listening_address(host, port) if process_id == 0 else coordinator
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=listen,  # JAX's default is every interface
        )
    leave_unshared_cache()
    # JAX now swallows SIGTERM, as a notice of preemption. `stop_requests` does that job here.
    signal.signal(signal.SIGTERM, usual)


def _own_gpus() -> list[int] | None:
    """This process's share of its machine's GPUs under Slurm or Open MPI; empty for all it sees.

    With None, JAX gives it one GPU, by its rank on the machine.
    """
    get = os.environ.get
    if get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if size := get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        tasks, rank = int(size), int(get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    elif layout := get("SLURM_STEP_TASKS_PER_NODE"):  # "2(x3),1" means 2, 2, 2 and 1
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
        each = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        tasks, rank = each[int(get("SLURM_NODEID", 0))], int(get("SLURM_LOCALID", 0))
        if get("SLURM_GPUS_PER_TASK"):  # Slurm then shows each task only its own
            return []
    else:
        return None
    if tasks == 1:
        return []
    if not (visible := get("CUDA_VISIBLE_DEVICES")):
        return None
    share = len(visible.split(",")) // tasks  # none, if the launcher has shared them out already
    return list(range(rank * share, (rank + 1) * share))


def _listening_address(host: str, port: str) -> str:
    """The coordinator's own address, or every interface if its name hides that address.

    Debian maps a machine's own name to 127.0.1.1, where no other host could reach it.
    """
    address = f"{host}:{port}"
    if host != "localhost" and not re.fullmatch(r"[\d.]+|.*:.*", host):
        with suppress(OSError):  # the check below names the cause
            found = socket.getaddrinfo(host, port)
            if any(ip_address(entry[4][0]).is_loopback for entry in found):
                address = f"0.0.0.0:{port}"
    address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address)
    host, _, port = address.rpartition(":")
    _check_can_listen(host, int(port))
    return address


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
