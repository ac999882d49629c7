"""The 2015 network and the whole command, against torch-fidelity on the same weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import flax_inception as fi
from flax_inception.cli import main
from flax_inception.compiler import ahead
from flax_inception.compiler.graph import Opaque
from flax_inception.compiler.reader import read
from flax_inception.metrics.features import FeatureNetwork
from flax_inception.metrics.inputs import in_memory
from flax_inception.weights.fid import read_variables
from flax_inception.weights.pretrained import tag_file
from tests.metrics.synthetic import statistics
from tests.metrics.weights import random_state, save, trained_state

ALL = "fid,sfid,kid,is,precision,recall,density,coverage"


def assert_close(actual, expected):
    assert abs(actual - expected).max() < 1e-4 * abs(expected).max()


def peers_features(path, images):
    """Also `input`, the resized images, and `biased`, the logits with their bias."""
    fidelity, torch = pytest.importorskip("torch_fidelity"), pytest.importorskip("torch")
    layers = {"pool": "2048", "logits": "logits_unbiased", "biased": "logits"}
    network = fidelity.FeatureExtractorInceptionV3("v3", list(layers.values()), str(path))
    found = {}
    network.Mixed_6d.branch1x1.register_forward_hook(
        lambda _, __, y: found.update(spatial=y[:, :7].permute(0, 2, 3, 1).flatten(1))
    )
    network.Conv2d_1a_3x3.register_forward_pre_hook(
        lambda _, x: found.update(input=x[0].permute(0, 2, 3, 1))
    )
    found.update(zip(layers, network(torch.tensor(images).permute(0, 3, 1, 2)), strict=True))
    return {name: value.numpy() for name, value in found.items()}


@pytest.fixture(scope="module")
def expected(images, tmp_path_factory):
    pytest.importorskip("torch")
    return peers_features(save(trained_state(), tmp_path_factory.mktemp("fid") / "w.pth"), images)


def test_the_command_gives_the_metrics_of_torch_fidelitys_features(
    weights, images, expected, tmp_path, capsys
):
    for index, image in enumerate(images[:14]):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    np.savez(real := tmp_path / "real.npz", images[14:].transpose(0, 3, 1, 2) / 127.5 - 1)
    saved, options = tmp_path / "saved.npz", ["--weights", str(weights), "--metrics", ALL]
    options += ["--value-range", "-1,1"]
    with pytest.raises(SystemExit, match="0"):
        main(["fid", str(tmp_path), str(real), *options, "--json", "--save-stats", str(saved)])
    out, err = capsys.readouterr()
    sides = ({name: rows[part] for name, rows in expected.items()} for part in np.s_[:14, 14:])
    wanted = fi.generative_metrics(*(statistics(side, ALL) for side in sides), ALL)
    assert wanted.keys() == {*ALL.split(","), "is_std", "kid_std"}
    assert json.loads(out) == pytest.approx(wanted, rel=1e-4)
    assert "Samples: 14 images. Reference: 10 images. Resize: tensorflow." in err

    with pytest.raises(SystemExit, match="0"):
        main(["fid", str(saved), "--metrics", "is"])  # which needs no weights
    assert f"Inception Score  {wanted['is']:.3f}"[:-1] in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"tensorflow for .*saved\.npz, clean for"):
        main(["fid", str(real), str(saved), *options, "--resize", "clean"])
    np.savez(theirs := tmp_path / "theirs.npz", feats=expected["pool"])
    with pytest.raises(SystemExit, match="0"):
        main(["fid", str(saved), str(theirs), "--metrics", "recall"])
    assert "tensorflow, but not recorded for the reference" in capsys.readouterr().out


def test_trained_features_on_the_host_and_in_a_users_pmap(weights, images, expected):
    features = fi.FIDFeatures(weights, value_range=(-1, 1))
    batches = list(features.stream(in_memory(images[:18], None).readers))
    mapped = jax.pmap(features)(images[:2, None].transpose(0, 1, 4, 2, 3) / 127.5 - 1)
    for name, rows in mapped.items():
        assert_close(np.concatenate([batch[name] for batch in batches]), expected[name][:18])
        assert_close(np.asarray(rows)[:, 0], expected[name][:2])


def test_random_weights_and_every_way_to_open_them(images, tmp_path):
    pytest.importorskip("torch")
    expected = peers_features(path := save(random_state(), tmp_path / "w.pth"), images[:1])
    for name, rows in jax.jit(fi.FIDFeatures(path))(images[:1]).items():
        assert_close(rows, expected[name])
    model = fi.load(path)
    assert model.module.fid_pools
    assert model.preprocess([images[0]]).shape == (1, 299, 299, 3)
    reference = fi.to_torch(model)
    batch = pytest.importorskip("torch").tensor(expected["input"]).permute(0, 3, 1, 2)
    assert_close(reference(batch).detach().numpy(), expected["biased"])
    assert fi.from_torch(reference).module.fid_pools


def test_other_inception_weights_keep_torchvisions_pools_and_give_no_fid():
    trained = trained_state() | {"Conv2d_1a_3x3.bn.num_batches_tracked": np.array(500)}
    assert not fi.from_torch(trained).module.fid_pools
    with pytest.raises(fi.UserError, match="1,000 classes"):
        fi.FIDFeatures(tag_file("inception_v3.tv_in1k"))


def test_adms_statistics_serve_fid_and_its_images_only_the_rest(weights, images, tmp_path):
    np.savez(
        path := tmp_path / "adm.npz", images[:8], mu=np.zeros(2048), sigma=np.zeros((2048,) * 2)
    )
    fi.generative_metrics(path, None, "recall", weights, save_stats=(saved := tmp_path / "s.npz"))
    scores = fi.generative_metrics(images[:8], saved, "fid,precision", weights)
    assert scores["precision"] == 1
    assert scores["fid"] > 100  # its images would give 0
    with pytest.raises(fi.UserError, match="do not serve sfid"):
        fi.generative_metrics(images, path, "sfid", weights)


def test_every_convolution_and_pool_runs_on_the_compilers_layers(weights):
    image = jax.ShapeDtypeStruct((1, 299, 299, 3), np.float32)
    traced = ahead.trace(FeatureNetwork().apply, read_variables(weights), image)
    left = []
    jax.make_jaxpr(lambda x: left.extend(read(traced.jaxpr, [*traced.weights, x])[0].nodes))(image)
    shapes = [out.shape for node in left if isinstance(node, Opaque) for out in node.outputs]
    assert shapes == [(1, 17, 17, 7), (1, 2048 + 2023 + 1008)]  # sFID's slice, and the result


def test_a_pth_file_is_read_without_pytorch(tmp_path):
    pytest.importorskip("torch")
    path = save(trained_state(), tmp_path / "w.pth")
    script = "import sys, flax_inception as fi; fi.FIDFeatures(sys.argv[1])"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.skipif("ADM_BATCHES" not in os.environ, reason="ADM_BATCHES names no folder")
def test_the_published_values_of_adm():
    """With the real weights, and OpenAI's two files in that folder: 60,000 images."""
    folder = Path(os.environ["ADM_BATCHES"])
    samples = folder / "admnet_guided_upsampled_imagenet256.npz"
    scores = fi.generative_metrics(samples, folder / "VIRTUAL_imagenet256_labeled.npz", ALL)
    assert (scores["fid"], scores["sfid"]) == pytest.approx((3.94256, 6.14043), abs=0.01)
    # ADM measures distances in float16, and cuts the Inception Score's splits without a shuffle.
    assert (scores["precision"], scores["recall"]) == pytest.approx((0.8265, 0.5309), abs=0.002)
    assert scores["is"] == pytest.approx(215.837, rel=0.01)
