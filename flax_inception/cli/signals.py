"""Ctrl-C and SIGTERM end a command at once, whatever it is doing.

An exception would not: imports and callbacks swallow it, and Python runs no handler while the main
thread is in XLA's compiler. The system's default action would leave drafts and a hidden cursor
behind, and does not apply to a container's first process.
"""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from ..weights.atomic import remove_drafts

SIGNALS = (signal.SIGINT, signal.SIGTERM)
SHOW_CURSOR = b"\x1b[?25h\n"

_lasting = ExitStack()  # never closed


@contextmanager
def stopping_at_once(until_exit: bool) -> Iterator[None]:
    """Handle the signals in this block, or from now on. One that the parent ignores stays ignored.

    Code that has something to save, as training does, may put its own handlers in place for a time.
    """
    with ExitStack() as block:
        stack = _lasting if until_exit else block
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, _stop))
            # The moment a signal comes, Python writes its number to this socket.
            reader, writer = socket.socketpair()
            stack.enter_context(writer).setblocking(False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            threading.Thread(target=_watch, args=(reader,), daemon=True).start()
        yield


def _watch(reader: socket.socket) -> None:
    """Stand in for a busy main thread. Other handlers are given time, until a second Ctrl-C."""
    asked = False
    with reader:
        while received := reader.recv(1):
            if (number := received[0]) in SIGNALS:
                handlers = set(filter(callable, map(signal.getsignal, SIGNALS)))
                if handlers == {_stop} or (asked and number == signal.SIGINT):
                    _stop(number)
                asked = True


def _stop(number: int, frame: object = None) -> NoReturn:
    remove_drafts()
    with suppress(OSError):
        if os.isatty(2):
            os.write(2, SHOW_CURSOR)  # a progress bar hides it
    os._exit(128 + number)
