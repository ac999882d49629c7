"""Runs in processes of their own: signals, kills, and several hosts on loopback."""

import shutil
import signal
import socket

import chex
import numpy as np
import pytest

from flax_inception.training.job import train
from flax_inception.weights import checkpoints, storage
from tests.training.toys import has_logged, metrics_of, wait_until

SETTINGS = {"model": "toy", "batch_size": 16, "optimiser": "sgd", "averaging": 0.9, "log_every": 1}
RESULTS = ["Accuracy", "Run", "Report", "Try next"]


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (SETTINGS | settings).items()]


@pytest.fixture
def launch_pod(launch):
    def start(**settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        pod = {"coordinator": address, "processes": 2, "devices": 2}
        return [launch(*flags(**settings, **pod, process_id=i)) for i in range(2)]

    return start


def test_a_run_survives_signals_and_a_kill_in_mid_save_bit_for_bit(tmp_path, launch):
    settings = {"steps": 400, "devices": 2}
    whole = train(**SETTINGS, **settings, out=tmp_path / "whole")
    out, saved = storage.locate(tmp_path / "stopped"), 0

    for number in (signal.SIGTERM, signal.SIGINT):
        process = launch(*flags(**settings, out=out))
        wait_until(lambda past=saved: has_logged(out, past + 1), process)
        process.send_signal(number)
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 128 + number and "Traceback" not in errors
        assert saved < checkpoints.newest_step(out) == metrics_of(out)[-1][0] < 400
        saved = checkpoints.newest_step(out)
        assert f"saved at step {saved}" in errors

    process = launch(*flags(**settings, out=out, checkpoint_every=3))
    wait_until(lambda: has_logged(out, saved + 7) and any(out.glob("checkpoints/*tmp*")), process)
    process.kill()
    process.wait()

    resumed = train(**SETTINGS, **settings, out=out)
    chex.assert_trees_all_equal(resumed.model.variables, whole.model.variables)
    assert metrics_of(out) == metrics_of(whole.folder)


def test_two_hosts_equal_one_stop_together_and_resume_on_one_device(
    tmp_path, launch_pod, monkeypatch, float64
):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    settings = float64 | {"steps": 300, "evaluate_every": 5, "out": tmp_path / "pod"}
    first, second = launch_pod(**settings)
    wait_until(lambda: has_logged(tmp_path / "pod", 6), first, second)
    second.terminate()
    (_, first_said), (_, second_said) = (p.communicate(timeout=300) for p in (first, second))
    assert first.returncode == second.returncode == 128 + signal.SIGTERM, (first_said, second_said)
    assert "held-out accuracy" in first_said and "step" not in second_said
    stopped_at, evaluations = (
        metrics_of(tmp_path / "pod")[-1][0],
        metrics_of(tmp_path / "pod", "held_out_count"),
    )
    assert 5 < stopped_at == checkpoints.newest_step(storage.locate(tmp_path / "pod")) < 300
    assert evaluations[0] == (5, 359)

    rarely = {"evaluate_every": 300, "devices": 1}
    resumed = train(**SETTINGS | settings | rarely)
    alone = train(**SETTINGS | settings | rarely | {"out": tmp_path / "alone"})
    np.testing.assert_allclose(metrics_of(resumed.folder), metrics_of(alone.folder), rtol=1e-8)
    chex.assert_trees_all_close(resumed.model.variables, alone.model.variables, atol=1e-8)


def test_two_hosts_finish_one_hosts_run_and_one_of_them_speaks(tmp_path, launch_pod):
    alone = train(**SETTINGS, steps=4, checkpoint_every=2, devices=1, out=tmp_path / "alone")
    pod = shutil.copytree(alone.folder, tmp_path / "pod", ignore=shutil.ignore_patterns("4"))
    hosts = launch_pod(steps=4, out=pod)
    (first, errors), (second, _) = (host.communicate(timeout=300) for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0], errors
    assert "Resuming from step 2" in errors
    assert f"{alone.top1:.2%} on 359" in first and second == ""
    assert [line.split(":")[0] for line in first.splitlines()] == RESULTS
    assert metrics_of(pod, "held_out_loss") == [(4, pytest.approx(alone.loss, 1e-4))]


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_host_is_killed_the_other_ends_with_a_message(tmp_path, launch_pod, victim):
    hosts = launch_pod(steps=10**6, evaluate_every=10**6, checkpoint_every=10**6, out=tmp_path)
    wait_until(lambda: has_logged(tmp_path, 3), *hosts)
    hosts[victim].kill()
    _, errors = hosts[1 - victim].communicate(timeout=300)
    assert hosts[1 - victim].returncode != 0 and "Traceback" not in errors
    # Without the coordinator, JAX itself may end the process before this package can.
    assert "another of its processes" in errors or "another task died" in errors
