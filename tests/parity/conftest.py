import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests run each network a few times on tiny images, so compiling is nearly all."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
