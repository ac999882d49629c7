"""What `setup` does to the process."""

import os
import subprocess
import sys

import pytest

from flax_inception.runtime import GLIBC, MALLOC

FAULTS = """
import resource, flax_inception as fi
fi.setup()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(24 * 2**20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(not GLIBC, reason="needs glibc")
@pytest.mark.parametrize("own_settings", [False, True])
def test_freed_memory_is_kept_unless_the_user_has_tuned_malloc(own_settings):
    environment = os.environ | dict.fromkeys(MALLOC if own_settings else (), "131072")
    faults = int(subprocess.check_output([sys.executable, "-c", FAULTS], env=environment))
    assert (faults > 10) == own_settings
