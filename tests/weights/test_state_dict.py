"""PyTorch's modules, state dicts and files as users have them, and the way back."""

import argparse
import json
from functools import partial
from pathlib import Path

import chex
import numpy as np
import pytest

import flax_inception as fi
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.inference.load import from_torch, load, to_torch
from flax_inception.weights.file import write_state_dict
from tests.parity.references import (
    BUILDERS,
    NamedLeNet,
    assert_same_state,
    nn,
    random_reference,
    timm,
    torch,
)

safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture
def lenet():
    return random_reference("lenet")


@pytest.fixture(scope="module")
def googlenet():
    return random_reference("googlenet_torchvision")


def assert_same_model(actual, expected):
    chex.assert_trees_all_equal(actual.variables, expected.variables, strict=True)


@pytest.mark.parametrize("name", [name for name in BUILDERS if "/" not in name])
def test_a_round_trip_through_a_file_is_bit_exact(name, tmp_path):
    reference, path = random_reference(name), tmp_path / "export.safetensors"
    model = from_torch(reference.state_dict())
    assert type(model.module) is type(fi.create(name))
    write_state_dict(path, model.to_stored())
    exported = safetensors.load_file(path)
    assert_same_state(exported, reference.state_dict())
    reference.load_state_dict(exported, strict=True)
    path.unlink()  # VGG's is half a gigabyte


@pytest.mark.parametrize("name", [name for name in BUILDERS if "/" in name])
def test_other_layouts_become_the_reference_that_computes_the_same(name):
    original = random_reference(name)
    model = from_torch(original.state_dict())
    image = torch.randn(1, *model.preprocessing.shape[::-1], generator=torch.manual_seed(0))
    with torch.no_grad():
        expected = original(image)
        assert (to_torch(model)(image) - expected).abs().max() < 1e-5 * expected.abs().max()


def test_doubles_keep_every_digit(lenet):
    state = {key: value.double() / 3 for key, value in lenet.state_dict().items()}
    assert_same_state(to_torch(from_torch(state)).state_dict(), state)


def test_neither_side_shares_memory_with_the_other(lenet):
    model, expected = from_torch(lenet), from_torch(random_reference("lenet"))
    for reference in (lenet, to_torch(model)):
        for value in reference.state_dict().values():
            value.zero_()
    assert_same_model(model, expected)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "model.net."])
def test_prefixes_are_understood(prefix, lenet):
    state = {prefix + key: value for key, value in lenet.state_dict().items()}
    assert_same_model(from_torch(state), from_torch(lenet))


def test_wrapped_modules_are_understood_and_left_in_their_mode(lenet):
    for wrapped in (nn.DataParallel(lenet), nn.Sequential(lenet), torch.compile(lenet)):
        assert_same_model(from_torch(wrapped.train()), from_torch(lenet.state_dict()))
        assert lenet.training


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("entry", [None, "state_dict", "model", "weights"])
def test_checkpoints_that_wrap_the_state_dict_open(entry, zipped, lenet, tmp_path):
    optimiser = torch.optim.Adam(lenet.parameters()).state_dict()
    extras = {"optimizer": optimiser, "args": argparse.Namespace(lr=1), "best": np.float64(0.9)}
    saved = {entry: lenet.state_dict(), **extras} if entry else lenet.state_dict()
    torch.save(saved, tmp_path / "last.pth", _use_new_zipfile_serialization=zipped)
    assert_same_model(load(tmp_path / "last.pth"), from_torch(lenet))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("save", [torch.save, safetensors.save_file])
def test_half_precision_files_widen_exactly(dtype, save, lenet, tmp_path):
    save(lenet.to(dtype).state_dict(), tmp_path / "half")
    assert_same_model(load(tmp_path / "half"), from_torch(lenet.float()))


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pth_file_cannot_run_code(zipped, lenet, tmp_path):
    save = partial(torch.save, f=tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    save({"model": lenet.state_dict(), "hook": Touch(tmp_path / "ran")})
    assert_same_model(load(tmp_path / "model.pth"), from_torch(lenet))
    assert not (tmp_path / "ran").exists()
    save(lenet)
    with pytest.raises(fi.UserError, match=r"could run code.*state_dict"):
        load(tmp_path / "model.pth")


def test_a_truncated_pth_file_is_named(lenet, tmp_path):
    path = tmp_path / "model.pth"
    torch.save(lenet.state_dict(), path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(fi.UserError, match=r"model\.pth is damaged"):
        load(path)


def test_every_key_is_used_or_named(lenet):
    state = lenet.state_dict()
    changes = {
        "Unknown: 'bn.weight'": {"bn.weight": torch.ones(3)},
        "Unknown: 'fc1.num_batches_tracked'": {"fc1.num_batches_tracked": torch.tensor(1)},
        r"fc1.weight is \[120, 256\], not \[120, 400\]": {"fc1.weight": torch.ones(120, 256)},
        "Not floating-point: 'fc2.bias'": {"fc2.bias": torch.ones(84, dtype=torch.int8)},
        "holds fc2.bias twice": {"module.fc2.bias": torch.ones(84)},
    }
    for message, change in changes.items():
        with pytest.raises(fi.UserError, match=message):
            from_torch(state | change)
    for missing in state.keys() - {"conv2.weight"}:  # without which it is no LeNet
        with pytest.raises(fi.UserError, match=missing):
            from_torch({key: value for key, value in state.items() if key != missing})


def test_several_state_dicts_are_not_guessed_between(lenet):
    with pytest.raises(fi.UserError, match="several state dicts: 'student', 'teacher'"):
        from_torch({"student": lenet.state_dict(), "teacher": lenet.state_dict()})
    with pytest.raises(fi.UserError, match="got a str"):
        from_torch("model.pth")


def test_arguments_meant_for_something_else_are_refused(lenet):
    with pytest.raises(fi.UserError, match="from_torch takes"):
        load(lenet)
    with pytest.raises(fi.UserError, match="does not transform its input"):
        from_torch(lenet, transform_input=True)


def test_auxiliary_heads_may_be_there_or_not_but_not_in_part(googlenet):
    state = googlenet.state_dict()
    without = {key: value for key, value in state.items() if not key.startswith("aux")}
    assert from_torch(state).module.aux_heads and not from_torch(without).module.aux_heads
    fine_tuned = state | {"fc.weight": torch.ones(2, 1024), "fc.bias": torch.ones(2)}
    assert not from_torch(fine_tuned).module.aux_heads
    with pytest.raises(fi.UserError, match=r"Missing: 'aux1\.fc1\.bias.*delete all their keys"):
        from_torch({key: value for key, value in state.items() if key != "aux1.fc1.bias"})


def test_transform_input_is_an_option_and_leaves_the_weights(googlenet):
    inside, outside = from_torch(googlenet), from_torch(googlenet.state_dict())
    assert inside.module.transform_input and not outside.module.transform_input
    for model in (inside, outside):  # only the state dict leaves the user to allow for it
        with pytest.raises(fi.UserError) as refusal:
            model.preprocess([])
        assert ("transform_input=True" in str(refusal.value)) == (model is outside)
    assert_same_model(inside, outside)
    assert from_torch(googlenet.state_dict(), transform_input=True).module == inside.module


@pytest.mark.parametrize("change", ["activation", "padding", "normalisation"])
def test_a_module_that_computes_something_else_is_refused(change):
    reference = random_reference("lenet/stacked")
    if change == "activation":
        reference.stack[1] = nn.Tanh()
    elif change == "padding":
        reference.stack[0].padding = (2, 2)
    else:
        reference = nn.Sequential(nn.InstanceNorm2d(1), reference)
    with pytest.raises(fi.UserError, match="does not give its logits"):
        from_torch(reference)


def test_labels_line_up_with_the_head():
    def model(classes, **options):
        return from_torch(NamedLeNet(3, classes), **options)

    imagenet, tensorflow = model(1000), model(1001)
    assert (imagenet.labels[281], imagenet.wordnet_ids[281]) == ("tabby", "n02123045")
    assert tensorflow.labels == ("background", *imagenet.labels)
    assert tensorflow.wordnet_ids[1:] == imagenet.wordnet_ids
    assert model(2).labels == ("0", "1") and model(2).wordnet_ids is None
    assert model(2, labels=["cat", "dog"]).labels == ("cat", "dog")
    assert model(2, labels=range(5, 7)).labels == ("5", "6")
    with pytest.raises(fi.UserError, match="2 labels for a head of 3"):
        model(3, labels=["cat", "dog"])


def test_a_preprocessing_that_is_given_must_fit_the_network(lenet):
    assert from_torch(lenet, preprocessing=Preprocessing(32)).preprocessing.shape == (32, 32, 1)
    with pytest.raises(fi.UserError, match="at least 16x16"):
        from_torch(lenet, preprocessing=Preprocessing(8))


def test_timms_own_preprocessing_comes_with_its_modules_and_folders(tmp_path):
    reference = random_reference(lambda: timm.create_model("inception_v3.gluon_in1k"))
    expected = Preprocessing(299, 0.875, "bicubic", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert from_torch(reference).preprocessing == expected
    safetensors.save_file(reference.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": reference.pretrained_cfg}))
    assert load(tmp_path / "model.safetensors").preprocessing == expected
