"""Joining a job and sharing its folder. JAX's cluster, the resolver and NFS are all stand-ins."""

import os
import shutil
import signal
import socket
from pathlib import Path
from unittest import mock

import jax
import pytest

from flax_inception.errors import UserError
from flax_inception.runtime import cache
from flax_inception.training import folder, hosts
from flax_inception.weights import run, storage

RUN = Path(__file__).parents[1] / "weights" / "run_format_1"
EIGHT = "0,1,2,3,4,5,6,7"


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(signal, "signal", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "CUDA_", "JAX_LOCAL", "JAX_COORDINATOR")):
            monkeypatch.delenv(name)
    return jax.distributed.initialize


def slurm(layout, node, rank, **more):
    return {"SLURM_STEP_TASKS_PER_NODE": layout, "SLURM_NODEID": node, "SLURM_LOCALID": rank} | more


def mpi(size, rank, **more):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": size, "OMPI_COMM_WORLD_LOCAL_RANK": rank} | more


@pytest.mark.parametrize(
    ("environment", "gpus"),  # for JAX, [] means all, and None one GPU by the local rank
    [
        ({}, None),
        (slurm("1(x4)", 3, 0), []),
        (slurm("2(x3),1", 3, 0, CUDA_VISIBLE_DEVICES=EIGHT), []),
        (slurm("2(x3),1", 2, 1, CUDA_VISIBLE_DEVICES=EIGHT), [4, 5, 6, 7]),
        (slurm("8(x12)", 11, 5, CUDA_VISIBLE_DEVICES=EIGHT), [5]),
        (slurm("8", 0, 5, CUDA_VISIBLE_DEVICES="5"), []),
        (slurm("2", 0, 1, CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_PER_TASK=2), []),
        (slurm("1", 0, 0, JAX_LOCAL_DEVICE_IDS="2,3"), None),
        (mpi(1, 0), []),
        (mpi(8, 3), None),
        (slurm("1(x2)", 0, 0) | mpi(4, 3, CUDA_VISIBLE_DEVICES=EIGHT), [6, 7]),
    ],
)
def test_auto_shares_out_a_machines_gpus(initialize, monkeypatch, environment, gpus):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    hosts.join("auto")
    assert initialize.call_args.kwargs["local_device_ids"] == gpus


@pytest.mark.parametrize(
    ("host", "resolved", "bound"),
    [
        ("first", "127.0.1.1", "0.0.0.0"),
        ("first", "192.0.2.1", "first"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("[::1]", "::1", "[::1]"),
    ],
)
def test_the_coordinator_listens_where_other_hosts_reach_it(
    initialize, monkeypatch, host, resolved, bound
):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved, 1234))])
    monkeypatch.setattr(socket, "create_server", mock.Mock())
    hosts.join(f"{host}:1234", 2, 0)
    assert initialize.call_args.args[0] == f"{host}:1234"
    assert initialize.call_args.kwargs["coordinator_bind_address"] == f"{bound}:1234"


@pytest.mark.parametrize("joined_first", [False, True])
@pytest.mark.parametrize("given", [None, "gs://shared/compiled"])
def test_hosts_keep_no_compile_cache_of_their_own(monkeypatch, tmp_path, given, joined_first):
    values = {"jax_compilation_cache_dir": given, "jax_compilation_cache_max_size": -1}
    jax_here = mock.Mock(config=mock.Mock(values=values, update=values.__setitem__))
    monkeypatch.setattr(cache, "jax", jax_here)
    monkeypatch.setattr(cache, "compilation_cache", mock.Mock())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax_here.distributed.is_initialized.return_value = joined_first
    cache.keep_compiled_programs()
    if not joined_first:
        assert values["jax_compilation_cache_dir"]
        jax_here.distributed.is_initialized.return_value = True
        hosts.join("127.0.0.1:1234", 2, 1)
    assert values["jax_compilation_cache_dir"] == given


class TestSecondHost:
    """It sees the first host's writes late, as on NFS."""

    @pytest.fixture
    def late(self, monkeypatch, tmp_path):
        """This host's view of RUN, which it gains only by waiting."""
        view = storage.locate(tmp_path / "run")
        monkeypatch.setattr(hosts, "is_first", lambda: False)
        copy = mock.Mock(side_effect=lambda _: shutil.copytree(RUN, view, dirs_exist_ok=True))
        monkeypatch.setattr(
            folder, "time", mock.Mock(sleep=copy, monotonic=lambda: copy.call_count)
        )
        return view

    @pytest.fixture
    def description(self, monkeypatch):
        written = folder._checksum(storage.locate(RUN) / "run.json")
        monkeypatch.setattr(folder, "_from_first_host", lambda _: written)
        return run.read_description(storage.locate(RUN))

    @pytest.mark.parametrize("stale", [False, True])
    def test_it_waits_for_this_runs_description(self, late, description, stale):
        if stale:
            late.mkdir()
            (late / "run.json").write_text((RUN / "run.json").read_text().replace("0.02", "0.5"))
        with folder.claimed(late, description):
            assert folder.time.sleep.call_count == 1

    def test_it_waits_for_the_chosen_checkpoint(self, late, monkeypatch):
        monkeypatch.setattr(folder, "_from_first_host", lambda _: 21)
        assert folder.resume_point(late, pytest.fail).step == 20

    def test_a_folder_that_is_not_shared_is_refused(self, late, description):
        folder.time.sleep.side_effect = None
        with pytest.raises(UserError, match="cannot see"), folder.claimed(late, description):
            pass
        assert folder.time.monotonic() > 60
