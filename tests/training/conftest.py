import jax
import pytest

from flax_inception import models
from tests.training import toys


@pytest.fixture(scope="module", autouse=True)
def toy_architecture():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models.ARCHITECTURES, "toy", models.Architecture(toys.Toy))
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield {"precision": "float64"}


@pytest.fixture
def launch():
    """Starts the train command in a process of its own, which ends with the test at the latest."""
    processes = []

    def start(*arguments):
        processes.append(toys.launch(*arguments))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
