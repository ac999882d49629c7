import numpy as np
import pytest
from PIL import Image

from tests.metrics.weights import trained_state


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """As safetensors, which needs no PyTorch to write."""
    from safetensors.numpy import save_file

    save_file(trained_state(), path := tmp_path_factory.mktemp("fid") / "weights.safetensors")
    return path


@pytest.fixture(scope="session")
def images():
    """24 smooth pictures with some noise, 40 by 56 pixels."""
    random = np.random.default_rng(0)
    coarse = [random.integers(0, 256, (side, side, 3), np.uint8) for side in range(2, 26)]
    smooth = [Image.fromarray(each).resize((56, 40), Image.Resampling.BICUBIC) for each in coarse]
    noisy = np.stack(smooth) + random.normal(0, 4, (24, 40, 56, 3))
    return random.permutation(noisy.clip(0, 255).astype(np.uint8))
