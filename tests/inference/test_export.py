"""Exported files, run by JAX or ONNX Runtime alone."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.cli import main
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.inference.export import export
from flax_inception.inference.model import Model
from flax_inception.layers import AveragePool, Conv, GlobalAveragePool, MaxPool, Network
from tests.models.variables import random_variables

LABELS = ("café", "<b>", 'say "cheese"')
LOADERS = {
    "stablehlo": """
import jax, pathlib
exported = jax.export.deserialize(bytearray(pathlib.Path(path).read_bytes()))
assert exported.platforms == ("cpu", "cuda", "tpu")
run = exported.call
""",
    "onnx": """
import onnxruntime
runtime = onnxruntime.InferenceSession(path)
run = lambda images: runtime.run(["logits"], {"images": images})[0]
""",
}
SCRIPT = """
import json, sys, numpy
sys.modules["flax_inception"] = sys.modules["flax"] = None  # importing either now fails
path, images = sys.argv[1], numpy.load(sys.argv[2])
{loader}
print(json.dumps([run(images[:1]).tolist(), run(images[1:]).tolist()]))
"""


def model_of(module, size):
    preprocessing = Preprocessing(size, mean=(0.4, 0.5, 0.6))
    return Model(module, random_variables(module, preprocessing.shape), preprocessing, LABELS)


def logits_of(model, images):
    with fi.plain():
        return jax.jit(model.module.apply)(model.variables, images)


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(["export", *map(str, arguments)])
    return exit.value.code


@pytest.fixture(params=LOADERS)
def format(request):
    if request.param == "onnx":
        pytest.importorskip("jax2onnx")
    return request.param


@pytest.fixture(scope="module")
def lenet():
    return model_of(fi.create("lenet", num_classes=3), 32)


def test_the_file_runs_without_this_package_at_any_batch_size(format, tmp_path, capsys):
    model = model_of(fi.create("googlenet_bn", num_classes=3, width=0.1, aux_heads=True), 37)
    model.save(tmp_path / "model")
    out = tmp_path / "new folder" / f"model.{format}"
    assert run_command(tmp_path / "model", "--format", format, "--out", out) == 0
    assert capsys.readouterr().out.splitlines() == [str(out), f"{out}.json"]

    images = model.preprocess(
        np.random.default_rng(0).integers(256, size=(4, 40, 50, 3), dtype=np.uint8)
    )
    np.save(tmp_path / "images.npy", images)
    script = SCRIPT.format(loader=LOADERS[format])
    command = [sys.executable, "-c", script, out, tmp_path / "images.npy"]
    one, three = json.loads(subprocess.check_output(command))
    np.testing.assert_allclose(one + three, logits_of(model, images), atol=1e-5)

    assert json.loads(Path(f"{out}.json").read_bytes()) == {
        "version": 2,
        "format": format,
        "input_shape": [None, 37, 37, 3],
        "preprocessing": {
            "size": 37,
            "crop_fraction": 0.875,
            "interpolation": "bilinear",
            "mean": [0.4, 0.5, 0.6],
            "std": [0.5, 0.5, 0.5],
            "bgr": False,
            "white": None,
        },
        "labels": list(LABELS),
        "wordnet_ids": None,
    }


class Pools(Network):
    """Every way in which a pool can pad, on values of both signs."""

    def layers(self):
        yield Conv(4, 3, relu=False)
        yield AveragePool(3, 1, 1, count_padding=True)
        yield AveragePool(3, 1, 1, count_padding=False)
        yield MaxPool(3, 2, 1)
        yield AveragePool(3, 2, 1, count_padding=False)
        yield Conv(4, relu=False)
        yield AveragePool(3, 2, 1, count_padding=True)
        yield MaxPool(3, 2, "ceil")
        yield MaxPool(2, 1)
        yield GlobalAveragePool()


OWN = nn.Sequential([nn.Conv(4, (3, 3)), nn.relu, lambda x: x.mean((1, 2)), nn.Dense(3)])


@pytest.mark.parametrize("module", [Pools(3), OWN], ids=["pools", "plain Flax"])
def test_a_users_own_network(module, format, tmp_path):
    model = model_of(module, 48)
    path, _ = export(model, tmp_path / "own", format)
    loaded = {"path": path}
    exec(LOADERS[format], loaded)
    images = np.random.default_rng(1).standard_normal((3, 48, 48, 3), np.float32)
    np.testing.assert_allclose(loaded["run"](images), logits_of(model, images), atol=1e-5)


@pytest.mark.parametrize("module", [fi.create("lenet", num_classes=3), OWN], ids=["ours", "own"])
def test_stablehlo_asks_for_full_float32_products(module, tmp_path):
    path, _ = export(model_of(module, 32), tmp_path / "model", "stablehlo")
    lines = jax.export.deserialize(bytearray(path.read_bytes())).mlir_module().splitlines()
    for operation in ("stablehlo.convolution", "stablehlo.dot_general"):
        assert {line.count("HIGHEST") for line in lines if operation in line} == {2}


def test_an_export_replaces_an_earlier_one_but_no_other_file(lenet, format, tmp_path):
    for _ in range(2):
        export(lenet, tmp_path / "model", format)
    own = jax.export.export(jax.jit(abs))(1.0).serialize()
    (tmp_path / "model").write_bytes(own)
    with pytest.raises(fi.UserError, match="Will not overwrite"):
        export(lenet, tmp_path / "model", format)
    assert (tmp_path / "model").read_bytes() == own


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_a_bad_conversion_is_refused(lenet, fault, tmp_path, monkeypatch):
    jax2onnx = pytest.importorskip("jax2onnx")
    convert = jax2onnx.to_onnx

    def faulty(forward, *arguments, **options):
        graph = convert(forward, *arguments, **options)
        relu = next(node for node in graph.graph.node if node.op_type == "Relu")
        relu.op_type = "Abs" if fault == "wrong" else "Unheard"
        return graph

    monkeypatch.setattr(jax2onnx, "to_onnx", faulty)
    with pytest.raises(fi.UserError, match=r"converted graph.*as stablehlo"):
        export(lenet, tmp_path / "model.onnx", "onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", ["write_bytes", "write_text"])
def test_a_full_disk_leaves_the_earlier_export_whole(lenet, failing, tmp_path, monkeypatch):
    written = export(lenet, tmp_path / "model", "stablehlo")
    before = {path: path.read_bytes() for path in written}
    write = getattr(Path, failing)

    def write_half(path, contents, **options):
        write(path, contents[: len(contents) // 2], **options)
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, failing, write_half)
    other = replace(
        lenet, variables=jax.tree.map(np.negative, lenet.variables), labels=("a", "b", "c")
    )
    with pytest.raises(OSError, match="No space"):
        export(other, tmp_path / "model", "stablehlo")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_safetensors_holds_pytorchs_keys(lenet, tmp_path):
    from safetensors.numpy import load_file

    lenet.save(tmp_path / "model")
    out = tmp_path / "reference.safetensors"
    assert run_command(tmp_path / "model", "--format", "safetensors", "--out", out) == 0
    kernel = lenet.variables["params"]["conv2"]["kernel"]
    np.testing.assert_array_equal(load_file(out)["conv2.weight"], kernel.transpose(3, 2, 0, 1))


def test_the_model_is_not_overwritten_by_its_own_export(lenet, tmp_path):
    path = tmp_path / "model"
    lenet.save(path)
    before = path.read_bytes()
    assert "the model itself" in run_command(path, "--format", "stablehlo", "--out", path)
    assert path.read_bytes() == before


def test_an_unknown_format_and_a_missing_extra_are_named(lenet, tmp_path, monkeypatch):
    with pytest.raises(fi.UserError, match="Choose safetensors, stablehlo or onnx"):
        export(lenet, tmp_path / "model", "tflite")
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(fi.UserError, match=r"jax2onnx.*\[onnx\]"):
        export(lenet, tmp_path / "model", "onnx")
    assert not list(tmp_path.iterdir())


def test_a_tag_in_place_of_a_model_gets_a_message(tmp_path):
    with pytest.raises(fi.UserError, match="export takes a Model first, not a str"):
        export("inception_v3.tv_in1k", tmp_path / "model", "onnx")
    with pytest.raises(fi.UserError, match="to_torch takes a Model first, not a str"):
        fi.to_torch("inception_v3.tv_in1k")


def test_telemetry_is_off_before_the_converter_loads(lenet, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "jax2onnx", None)  # so that nothing loads, even on a failure
    with pytest.raises(fi.UserError):
        export(lenet, tmp_path / "model", "onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize("labels", [LABELS, ("no", "猫")])
def test_a_self_contained_graph_takes_pixels_and_gives_labels(labels, tmp_path):
    pytest.importorskip("jax2onnx")
    import onnx
    import onnxruntime

    model = model_of(fi.create("lenet", num_classes=len(labels) if labels[2:] else 1), 32)
    steps = Preprocessing(32, 1.0, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4), bgr=True)
    model = replace(model, labels=labels, preprocessing=steps)
    model.save(tmp_path / "model")
    out = tmp_path / "model.onnx"
    assert run_command(tmp_path / "model", "--format=onnx", "--out", out, "--self-contained") == 0
    onnx.checker.check_model(out, full_check=True)
    pixels = np.random.default_rng(1).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    runtime = onnxruntime.InferenceSession(out)
    probabilities, names = runtime.run(["probabilities", "label"], {"images": pixels})
    best = [row[0] for row in model.predict(pixels)]
    assert names.tolist() == [each.label for each in best]
    np.testing.assert_allclose(probabilities.max(1), [each.probability for each in best], atol=1e-5)
    assert json.loads(runtime.get_modelmeta().custom_metadata_map["labels"]) == list(labels)
    export(model, out, "onnx")  # it is known as an earlier export
    with pytest.raises(fi.UserError, match="Only an onnx file"):
        export(model, out, "stablehlo", self_contained=True)
