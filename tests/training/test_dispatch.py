"""The host stays ahead of the devices, and the hosts stop at the same step."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from flax_inception.training import dispatch


class Devices:
    """They finish a step only when the host waits for it. Another host is signalled at a step."""

    def __init__(self, monkeypatch, seconds_a_step, signalled_at=np.inf):
        self.seconds_a_step, self.signalled_at = seconds_a_step, signalled_at
        self.started, self.finished, self.idle_after, self.met_after = 0, 0, [], []
        clock = SimpleNamespace(monotonic=lambda: self.finished * seconds_a_step)
        monkeypatch.setattr(dispatch, "time", clock)
        monkeypatch.setattr(dispatch, "jax", SimpleNamespace(device_get=self.wait))
        monkeypatch.setattr(dispatch, "hosts", SimpleNamespace(largest=self.meet))

    def train_step(self, state, batch, flags):
        self.started += 1
        return state + 1, {"batch": batch}, self.largest(*flags)

    def wait(self, results):
        self.finished += 1
        if self.finished == self.started:
            self.idle_after.append(self.finished)
        return results

    def meet(self, *flags):
        self.met_after.append(self.finished)
        return self.largest(*flags)

    def largest(self, signal, seconds):
        return max(signal, 15 * (self.finished >= self.signalled_at)), seconds


def test_after_the_first_step_the_devices_always_have_work(monkeypatch):
    devices = Devices(monkeypatch, 0.1)
    dispatcher = dispatch.Dispatcher(devices, 0, itertools.count())
    for first in 0, 50:
        assert [m["batch"] for m in dispatcher.run(50, [])] == list(range(first, first + 50))
    assert devices.idle_after == devices.met_after == [1, 50, 100]
    assert dispatcher.seconds_a_step == pytest.approx(0.1)


@pytest.mark.parametrize("seconds_a_step", [0.01, 0.45, 0.9, 1.5, 30])
def test_another_hosts_signal_stops_this_one_within_four_seconds_or_one_step(
    monkeypatch, seconds_a_step
):
    devices = Devices(monkeypatch, seconds_a_step, signalled_at=20)  # that is, during step 20
    dispatcher = dispatch.Dispatcher(devices, 0, itertools.count())
    steps = len(list(dispatcher.run(100, [])))
    assert dispatcher.stop == 15 and steps == dispatcher.state == devices.finished >= 20
    assert (steps - 19) * seconds_a_step <= max(4, seconds_a_step)
