"""Process settings for the tests, and the fixtures that several packages share."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

# Set in the environment, so that the commands which tests start inherit them.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", tempfile.mkdtemp(prefix="compiled-"))
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.devices()  # settles their number, which a command that runs in this process would change

# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def imagenet_200():
    """200 ImageNet photos in folders named by WordNet id; their logits lie beside the folder."""
    if "IMAGENET_200" not in os.environ:
        pytest.skip("IMAGENET_200 does not name the folder of 200 ImageNet photos")
    return Path(os.environ["IMAGENET_200"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
