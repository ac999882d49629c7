"""The command line."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence

from ..errors import UserError
from .signals import stopping_at_once


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake, or the system's refusal, ends it with one message."""
    if (
        arguments is None
    ):  # importing and tracing make a million objects that last, and little litter
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    with stopping_at_once(until_exit=arguments is None):  # first, since imports take a while
        from ..reports.text import printable
        from .commands import app

        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # names may hold what its encoding lacks
                stream.reconfigure(errors="backslashreplace")
        try:
            app(arguments, prog_name="flax-inception")
        except (UserError, OSError) as error:
            sys.exit("\n".join(map(printable, f"Error: {error}".split("\n"))))
