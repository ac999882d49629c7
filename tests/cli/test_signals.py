"""Ctrl-C and SIGTERM, in processes whose command is a stand-in for the hard moments."""

import signal
import subprocess
import sys

import pytest

from flax_inception import cli
from flax_inception.weights.atomic import replacing

SCRIPT = """
import contextlib, hashlib, signal, sys, time
from flax_inception import cli
from flax_inception.cli import commands
from flax_inception.weights.atomic import replacing

def ready():
    print(flush=True)

def in_native_code():  # as in XLA's compiler, no handler runs
    with replacing(sys.argv[2]):
        ready()
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

def swallowing():
    while True:
        with contextlib.suppress(BaseException), replacing(sys.argv[2]):
            ready()
            time.sleep(60)

def saving():  # as training does
    received = []
    def note(number, frame):
        received.append(number)
        signal.signal(signal.SIGINT, usual)
    usual = signal.signal(signal.SIGINT, note)
    signal.signal(signal.SIGTERM, note)
    ready()
    while not received:
        time.sleep(0.01)
    time.sleep(0.2)
    in_native_code()

def waiting():
    ready()
    input()

signal.signal(signal.SIGINT, signal.SIG_IGN if sys.argv[1] == "waiting" else signal.SIG_DFL)
commands.app = lambda *_, **__: globals()[sys.argv[1]]()
cli.main()
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(moment):
        command = [sys.executable, "-c", SCRIPT, moment, tmp_path / "out"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, **pipes))
        assert processes[-1].stdout.readline()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def ending(process, reply=None):
    errors = process.communicate(reply, timeout=30)[1]
    return process.returncode, errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["in_native_code", "swallowing"])
def test_a_signal_ends_the_command_and_its_draft(start, moment, number, tmp_path):
    process = start(moment)
    process.send_signal(number)
    assert ending(process) == (128 + number, b"") and not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_handler_of_the_commands_own_has_time_until_a_second_ctrl_c(start, number):
    process = start("saving")
    process.send_signal(number)
    assert process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert ending(process) == (130, b"")


def test_an_ignored_ctrl_c_stays_ignored(start):
    process = start("waiting")
    process.send_signal(signal.SIGINT)
    assert ending(process, b"\n") == (0, b"")


def test_the_next_write_removes_an_abandoned_draft_but_no_live_one(start, tmp_path):
    def drafts_after_a_write():
        with replacing(tmp_path / "another"):
            pass
        return {path.name for path in tmp_path.glob(".draft-*")}

    (tmp_path / ".draft-mine").mkdir()
    (tmp_path / ".draft-mine" / "another").touch()
    process = start("swallowing")
    assert len(drafts_after_a_write()) == 2
    process.kill()
    process.wait()
    assert drafts_after_a_write() == {".draft-mine"}


def test_a_caller_gets_its_handlers_back():
    before = [signal.getsignal(number) for number in signal.Signals]
    with pytest.raises(SystemExit):
        cli.main(["--help"])
    assert [signal.getsignal(number) for number in signal.Signals] == before
    assert signal.set_wakeup_fd(-1) == -1
