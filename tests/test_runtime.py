"""What `setup` does to the process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from flax_inception.compiler.cpu.process import GLIBC, MALLOC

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


CACHE = """
import os, pathlib, sys, warnings, jax, flax_inception as fi
from jax.experimental.compilation_cache import compilation_cache
warnings.simplefilter("error")
fi.setup()
folder = pathlib.Path(jax.config.values["jax_compilation_cache_dir"])

def entries_after(function):
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.clear_caches()
    jax.jit(function)(1.0)
    return {file: file.stat().st_size for file in folder.glob("*-cache")}

(entry,) = entries_after(jax.lax.sin)
for size in (0, 100):
    os.truncate(entry, size)
    assert entries_after(jax.lax.sin)[entry] > 100
for file in folder.glob("*-atime"):
    file.unlink()
fi.setup()
assert len(entries_after(jax.lax.cos)) == 2

jax.config.update("jax_compilation_cache_dir", str(entry / "not a folder"))
compilation_cache.reset_cache()
fi.setup()
entries_after(jax.lax.tan)
"""


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_the_compile_cache_heals_and_need_not_be_writable(variable, tmp_path):
    environment = os.environ | {"HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    environment[variable] = str(tmp_path / "cache")
    done = subprocess.run([sys.executable, "-c", CACHE], env=environment, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")


FORKS = """
import os, signal, jax, numpy as np, flax_inception as fi

def in_a_fork(work):
    if os.fork():
        return os.wait()
    signal.alarm(60)
    try:
        work()
        print("ran", flush=True)
    except fi.UserError as error:
        print("refused" if "spawn" in str(error) else error, flush=True)
    os._exit(0)

def check():
    from flax_inception.runtime import check_not_forked
    check_not_forked()

in_a_fork(lambda: (check(), jax.numpy.ones(1)))
in_a_fork(lambda: (jax.numpy.ones(1), check()))
jax.numpy.ones(1)
in_a_fork(check)  # before any module of ours was imported

from tests.inference.small_models import small_model
model, photo = small_model(), np.zeros((16, 16, 3), np.uint8)
run, batch = model.compile(), model.preprocess(photo)
model.predict(photo)
for work in (
    lambda: run(batch),
    lambda: model.predict(photo),
    lambda: model.embed(photo),
    lambda: model.preprocess(photo),  # as a data loader's workers do
):
    in_a_fork(work)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_worker_forked_after_jax_has_started_gets_a_message():
    root = Path(__file__).parents[1]
    outcomes = subprocess.check_output([sys.executable, "-c", FORKS], text=True, cwd=root).split()
    assert outcomes == ["ran", "ran", "refused", "refused", "refused", "refused", "ran"]
