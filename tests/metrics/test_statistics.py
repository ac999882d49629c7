"""The accumulator, and statistics files."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flax_inception as fi
from flax_inception.metrics import statistics as accumulating
from tests.metrics.synthetic import SETTINGS, features, rows, statistics


def assert_moments(actual, expected):
    moments = actual.summary().moments["pool"]
    assert actual.count == moments.size == len(expected)
    np.testing.assert_allclose(moments.mean, expected.mean(0, float), rtol=1e-13)
    assert abs(moments.covariance - np.cov(expected, rowvar=False)).max() < 1e-11


def test_batches_and_merges_give_numpys_moments_beside_a_large_mean(monkeypatch):
    monkeypatch.setattr(accumulating, "BLOCK", 16)
    pool = rows(50, 2048) + 1000
    first, second = fi.FIDStatistics(SETTINGS), fi.FIDStatistics(SETTINGS)
    for batch in np.split(pool[:49].copy(), [1, 1, 20, 23]):
        first.update({"pool": batch})
        batch[:] = 0  # the caller's own
    assert not any(first._pending.values())  # memory does not grow
    first.merge(second)
    second.update({"pool": pool[49:]})
    first.merge(second)
    assert_moments(first.across_hosts(), pool)


def test_padding_and_replicas_do_not_count():
    pool, total = rows(12, 2048), fi.FIDStatistics(SETTINGS)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    padded = np.concatenate([pool[:7], np.full((1, 2048), np.nan, np.float32)])
    sharded = jax.device_put(padded, NamedSharding(mesh, PartitionSpec("data")))
    total.update({"pool": sharded}, mask=np.arange(8) < 7)
    total.update({"pool": pool[4:].reshape(4, 2, -1)}, mask=(np.arange(8) > 2).reshape(4, 2))
    assert_moments(total, pool)


@pytest.mark.parametrize(
    ("batch", "mask", "message"),
    [
        (np.zeros((2, 2048)), None, "takes the dict"),
        ({"pool": np.zeros((2, 768))}, None, "2048"),
        ({"pool": np.zeros((2, 2048))}, [True], "mask must have shape"),
        ({"pool": np.full((2, 2048), np.nan)}, None, "not finite"),
    ],
)
def test_bad_features_are_refused(batch, mask, message):
    with pytest.raises(fi.UserError, match=message):
        fi.FIDStatistics(SETTINGS).update(batch, mask)


HOST = """
import sys, jax, numpy as np
host, address = int(sys.argv[1]), sys.argv[2]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from tests.metrics.synthetic import rows, statistics
from tests.metrics.test_statistics import assert_moments

def spread(array, *axes):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P(*axes))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

pool = rows(27, 2048)
own = statistics({"pool": pool[:3] if host else pool[3:8]}, "fid,kid")
own.update({"pool": spread(pool[8:12])})
own.update({"pool": spread(pool[12:20], "data")}, np.arange(8) < 7)
own.update({"pool": spread(pool[19:], "data")}, spread(np.arange(8) < 7, "data"))
assert_moments(total := own.across_hosts(), pool[:26])
assert sorted(total.summary().rows["pool"].sum(1)) == sorted(pool[:26].sum(1))
"""


def test_two_hosts_count_each_image_once():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    plain = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    commands = ([sys.executable, "-c", HOST, host, address] for host in "01")
    hosts = [subprocess.Popen(c, cwd=Path(__file__).parents[2], env=plain) for c in commands]
    try:
        assert [host.wait(180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


def test_a_saved_file_serves_its_metrics_and_pytorch_fid(tmp_path):
    metrics, path = "kid,is,recall", tmp_path / "ours.npz"
    ours, other = statistics(features(20), metrics), statistics(features(30, 1), metrics)
    ours.save(path)
    ours.save(path)  # its own earlier output
    assert fi.generative_metrics(path, other, metrics) == fi.generative_metrics(
        ours, other, metrics
    )
    with pytest.raises(fi.UserError, match="is the reference"):
        fi.generative_metrics(other, path, save_stats=path)
    with pytest.raises(fi.UserError, match="do not serve sfid"):
        fi.generative_metrics(path, path, "sfid")
    peer = pytest.importorskip("pytorch_fid.fid_score")
    mean, covariance = peer.compute_statistics_of_path(str(path), None, 1, 2048, "cpu")
    np.testing.assert_allclose(mean, features(20)["pool"].mean(0, float))
    assert abs(covariance - np.cov(features(20)["pool"], rowvar=False)).max() < 1e-12


def test_other_tools_files_are_read_and_never_overwritten(tmp_path):
    pool, ours = features(20, 1)["pool"], statistics(features(20))
    mean, covariance = pool.mean(0, float), np.cov(pool, rowvar=False)
    expected = fi.fid(ours, statistics({"pool": pool}))
    path = tmp_path / "theirs.npz"
    for arrays in {"mu": mean, "sigma": covariance}, {"ref_mu": mean, "ref_sigma": covariance}:
        np.savez(path, **arrays)
        assert fi.fid(ours, path) == pytest.approx(expected)
    np.savez(path, feats=pool)
    assert fi.fid(ours, path) == pytest.approx(expected)
    with pytest.raises(fi.UserError, match="Will not overwrite"):
        ours.save(path)


def test_our_file_is_not_overwritten_once_it_holds_a_users_arrays(tmp_path):
    (ours := statistics(features(4), "is")).save(path := tmp_path / "ours.npz")
    np.savez(path, labels=np.arange(4), **dict(np.load(path)))
    with pytest.raises(fi.UserError, match="Will not overwrite"):
        ours.save(path)


def test_statistics_that_are_known_not_to_match_are_refused(tmp_path):
    batch = features(6)
    ours = statistics(batch, "kid")
    for field, value in {"resize": "clean", "weights": "def", "precision": "bfloat16"}.items():
        other = statistics(batch, "kid", SETTINGS._replace(**{field: value}))
        other.save(tmp_path / "other.npz")
        with pytest.raises(fi.UserError, match=f"{field}.*{value} for .*other.npz"):
            fi.fid(ours, tmp_path / "other.npz")
        with pytest.raises(fi.UserError, match=field):
            ours.merge(other)
    np.savez(named := tmp_path / "cifar10_legacy_pytorch_train_32_kid.npz", feats=batch["pool"])
    with pytest.raises(fi.UserError, match=r"pytorch for .*cifar10"):
        fi.fid(ours, named)
    np.savez(tmp_path / "768.npz", mu=np.zeros(768), sigma=np.eye(768))
    with pytest.raises(fi.UserError, match="2,048 features"):
        fi.fid(ours, tmp_path / "768.npz")
    with pytest.raises(fi.UserError, match="at least 2 images"):
        fi.fid(fi.FIDStatistics(SETTINGS), ours)
