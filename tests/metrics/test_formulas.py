"""Each metric and resize against the tool that defines it, and against arithmetic."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from flax_inception.metrics import neighbours
from flax_inception.metrics.frechet import Moments, frechet_distance
from flax_inception.metrics.resize import resize_batch, resize_into
from flax_inception.metrics.subsets import inception_score, kernel_distance
from tests.metrics.synthetic import rows


def fidelity(module):
    return pytest.importorskip(f"torch_fidelity.{module}")


def tensors(*arrays):
    return [pytest.importorskip("torch").from_numpy(array) for array in arrays]


def distance(x, y):
    return frechet_distance(Moments.of(x), Moments.of(y))


def test_fid_is_torch_fidelitys():
    peer, x, y = fidelity("metric_fid"), rows(300, 96), rows(200, 96, 1, 0.3)
    moments = map(peer.fid_features_to_statistics, tensors(x, y))
    (expected,) = peer.fid_statistics_to_metric(*moments, False).values()
    assert distance(x, y) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("counts", [(2, 2), (5, 40), (400, 7), (300, 300)])
def test_fid_at_any_rank_is_that_of_the_datas_singular_values(counts):
    x, y = (rows(count, 128, seed).astype(float) for seed, count in enumerate(counts))
    a, b = ((each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (x, y))
    shift = x.mean(0) - y.mean(0)
    expected = shift @ shift + (a * a).sum() + (b * b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    assert distance(x, y) == pytest.approx(expected, rel=1e-7)
    assert 0 <= distance(x, x) < 1e-5
    # Other tools' files may hold float32, whose rounding leaves negative eigenvalues.
    narrow = [Moments(*(p.astype("f4").astype("f8") for p in Moments.of(z)[:2])) for z in (x, y)]
    assert frechet_distance(*narrow) == pytest.approx(expected, abs=1e-3 * (b * b).sum())


def test_fid_of_a_collapsed_generator():
    x, y = np.ones((9, 32), np.float32), rows(50, 32)
    expected = ((1 - y.mean(0)) ** 2).sum() + y.var(0, ddof=1).sum()
    assert distance(x, y) == pytest.approx(expected)
    assert distance(x, x) == 0


@pytest.mark.parametrize("counts", [(1040, 1010), (30, 50)])
def test_kid_is_torch_fidelitys(counts, monkeypatch):
    subsets = 3 if counts[0] > 1000 else 100
    if subsets == 3:
        monkeypatch.setattr("flax_inception.metrics.subsets.KID_SUBSETS", subsets)
    x, y = rows(counts[0], 16), rows(counts[1], 16, 1, 0.5)
    expected = fidelity("metric_kid").kid_features_to_metric(
        *tensors(x.astype(float), y.astype(float)),
        kid_subsets=subsets,
        kid_subset_size=min(1000, *counts),
        verbose=False,
    )
    assert kernel_distance(x, y) == pytest.approx(tuple(expected.values()), rel=1e-5)


def test_the_inception_score_is_torch_fidelitys():
    logits = 3 * rows(137, 50)
    expected = fidelity("metric_isc").isc_features_to_metric(*tensors(logits))
    assert inception_score(logits) == pytest.approx(tuple(expected.values()), rel=1e-10)


def test_neighbours_are_torch_fidelitys_and_prdcs_across_tiles(monkeypatch):
    monkeypatch.setattr(neighbours, "TILE", 64)
    x, y = rows(194, 24, 0, 0.4), rows(260, 24, 1)
    pair = fidelity("metric_prc").prc_features_to_metric(*tensors(x, y), verbose=False)
    others = pytest.importorskip("prdc").compute_prdc(y, x, 5)
    expected = {name: pair[name] for name in ("precision", "recall")}
    expected |= {name: others[name] for name in ("density", "coverage")}
    assert all(0.3 < value < 0.99 for value in expected.values())
    assert neighbours.neighbour_metrics(x, y) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_rounding_does_not_decide_for_repeated_images(seed, monkeypatch):
    monkeypatch.setattr(neighbours, "TILE", 17)
    random, distinct = np.random.default_rng(seed), rows(30, 200, seed) + 5
    x, y = distinct[random.integers(20, size=50)], distinct[random.integers(10, 30, size=60)]

    def squared(a, b):  # the same pair always gives the same bits
        return ((a[:, None].astype(float) - b) ** 2).sum(2)

    cross, real, fake = squared(x, y), np.sort(squared(y, y)), np.sort(squared(x, x))
    assert neighbours.neighbour_metrics(x, y) == {
        "precision": (cross <= real[:, 3]).any(1).mean(),
        "recall": (fake[:, 3] >= cross.T).any(1).mean(),
        "density": (cross < real[:, 5]).sum() / (5 * len(x)),
        "coverage": (cross < real[:, 5]).any(0).mean(),
    }


def test_no_distance_matrix_is_held_whole(monkeypatch):
    monkeypatch.setattr(neighbours, "TILE", 128)
    x = rows(2000, 8)
    tracemalloc.start()
    neighbours.neighbour_metrics(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) ** 2 / 2


def peers_resize(image, resize):
    if resize == "clean":
        return (pytest.importorskip("cleanfid.resize").build_resizer("clean")(image) - 128) / 128
    (batch,) = tensors(image.transpose(2, 0, 1)[None].astype(np.float32))
    if resize == "pytorch":
        forward = pytest.importorskip("pytorch_fid.inception").InceptionV3.forward
        no_network = SimpleNamespace(blocks=[lambda x: x], output_blocks=[0], last_needed_block=0)
        no_network.resize_input = no_network.normalize_input = True
        return forward(no_network, batch / 255)[0][0].numpy().transpose(1, 2, 0)
    peer = fidelity("interpolate_compat_tensorflow").interpolate_bilinear_2d_like_tensorflow1x
    return (peer(batch, (299, 299), align_corners=False)[0].numpy().transpose(1, 2, 0) - 128) / 128


@pytest.mark.parametrize("resize", ["tensorflow", "pytorch", "clean"])
def test_each_resize_is_its_tools(resize):
    for shape in (32, 32), (299, 299), (256, 701), (1, 2), (1030, 5):
        image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        expected = peers_resize(image, resize)
        resize_into(on_host := np.empty((299, 299, 3), np.float32), image, resize)
        np.testing.assert_allclose(on_host, expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(resize_batch(image[None], resize)[0], expected, rtol=0, atol=1e-5)
