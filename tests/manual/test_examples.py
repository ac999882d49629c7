"""The examples in the manual and in the public docstrings, as they are printed."""

import functools
import re
import shlex

import jax
import numpy as np
import optax
import pytest
import typer.main

import flax_inception as fi
from flax_inception import cli
from flax_inception.cli.commands import app
from tests.manual import stand_ins
from tests.manual.pages import DOCUMENTED, PAGES, blocks, section

COMMANDS = typer.main.get_command(app).commands
CHEAP_COMMANDS = ("predict", "embed", "evaluate")
TESTED_ELSEWHERE = ("own_loop.md",)  # tests/training/test_own_loop.py checks what it learns


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        stand_ins.shrink_networks(patch)
        stand_ins.shrink_fid(patch)
        stand_ins.write_files()
        stand_ins.shorten_training(patch)
        yield


@pytest.fixture(scope="module")
def given(folder):
    """What the examples leave to the reader."""
    model = fi.load("inception_v3.tv_in1k")
    images, key = model.preprocess(["cat.jpg", "dog.jpg"]), jax.random.key(0)
    names = {"fi": fi, "jax": jax, "np": np, "optax": optax, "functools": functools}
    names |= {"model": model, "net": model.module, "variables": model.variables, "key": key}
    names |= {"images": images, "x": images, "labels": np.int32([0, 1]), "MyNet": stand_ins.MyNet}
    names["batch"] = images, names["labels"]
    names["state"] = fi.TrainState.create(model.module, model.variables, optax.sgd(0.1))

    def generate(params, key):
        return params * jax.random.uniform(key, (3, 8, 8, 3), minval=-1)

    features = fi.FIDFeatures(value_range=(-1, 1))
    statistics = fi.FIDStatistics(features)
    statistics.update(features(images))
    keys = jax.random.split(key, jax.local_device_count())
    names |= {"generate": generate, "params": 1.0, "keys": keys}
    names |= {"batches": [generate(1, key) for key in keys], "batches_of_keys": [keys]}
    names["sample"] = lambda params, key: features(generate(params, key))
    return names | {"features": features, "statistics": statistics}


def with_pytorch(monkeypatch):
    """A LeNet stands for each of PyTorch's networks."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    model = stand_ins.lenet(3, ("cat", "dog"))
    module = fi.to_torch(model)
    monkeypatch.setattr(torchvision.models, "inception_v3", lambda **_: module)
    torch.save(module.state_dict(), "vgg_pets.pth")
    fi.export(model, "weights.safetensors", "safetensors")
    return {"module": module, "torchvision": torchvision}


def run(code, given, monkeypatch):
    names = dict(given)
    if re.search(r"_torch|torchvision", code):
        names |= with_pytorch(monkeypatch)
    if "nnx" in code or "onnx" in code:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    if "onnx" in code:
        pytest.importorskip("jax2onnx")
    for name, format in re.findall(r'Path\("(v3\.(onnx|stablehlo))', code):
        fi.export(given["model"], name, format)
    exec(code, names)
    for expression, stated in re.findall(r"^(fi\.count.*)  # ([\d,]+)$", code, re.MULTILINE):
        assert f"{eval(expression, names):,}" == stated


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in TESTED_ELSEWHERE]
)
def test_a_pages_python_runs(page, given, monkeypatch):
    run("\n".join(blocks(page, "python")), given, monkeypatch)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstrings_example_runs(name, given, monkeypatch):
    run(section(name, "Example"), given, monkeypatch)


def commands_in(text):
    lines = re.findall(r"\bflax-inception (.*?)\"?$", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_parses_and_the_cheap_ones_run(folder):
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    texts += [command.help for command in COMMANDS.values()]
    commands = {tuple(words) for text in texts for words in commands_in(text)}
    assert {name for name, *_ in commands} == set(COMMANDS)
    for name, *arguments in sorted(commands):
        COMMANDS[name].make_context(name, list(arguments))
        if name in CHEAP_COMMANDS:
            with pytest.raises(SystemExit) as stopped:
                cli.main([name, *arguments])
            assert stopped.value.code == 0, arguments


def test_the_stand_ins_stages_are_the_real_networks(folder):
    for architecture, stages in stand_ins.STAGES.items():
        real = type(fi.create(architecture)).__base__()
        cost = fi.count(real, (real.image_size, real.image_size, 3))
        assert set(stages) <= {stage.name for stage in cost.stages}
