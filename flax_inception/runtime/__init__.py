"""Facts about this process: its cores, its compile cache, and whether it is a fork."""

import functools

import loky

from .fork import check_not_forked as check_not_forked


@functools.cache
def cores() -> int:
    """The number of cores that this process may use, within a container's quota too."""
    return loky.cpu_count()
