"""What a ported model knows about its pictures and classes, and how it is told the rest."""

import argparse
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import flax_inception as fi
from flax_inception.cli import bulk
from flax_inception.cli.export import export
from flax_inception.weights import declared
from flax_inception.weights.imagenet import MEAN, STD
from flax_inception.weights.labels import ClassNumbers
from flax_inception.weights.recognise import RELEASED
from tests.parity.references import NamedLeNet, random_reference, timm, torch

PICTURES = np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
NAMES = ("dog", "cat", "owl")
STATED = fi.Preprocessing(48, 1.0, mean=MEAN, std=STD)  # with LeNet's crop and filter


@pytest.fixture
def state():
    return random_reference(lambda: NamedLeNet(3, 3)).state_dict()


@pytest.fixture
def file(state, tmp_path):
    torch.save(state, tmp_path / "model.pth")
    return tmp_path / "model.pth"


def test_unstated_weights_take_batches_and_no_pictures(file, tmp_path):
    fi.load(file).save(tmp_path / "saved")
    fi.export(fi.load(tmp_path / "saved"), tmp_path / "exported", "safetensors")
    model = fi.load(tmp_path / "exported")
    assert isinstance(model.labels, ClassNumbers)
    for call in (model.predict, model.logits, model.embed, model.preprocess):
        with pytest.raises(fi.UserError, match=r"--mean 0\.485,0\.456,0\.406.*\n.*--mean 0\.5,"):
            call(PICTURES)
    assert model.compile()(np.zeros((1, 48, 48, 3), np.float32)).shape == (1, 3)
    comparison = fi.compare(model)
    assert comparison.agrees and "which these weights do not state" in str(comparison)


def test_a_size_and_a_normalisation_are_both_needed_and_may_come_apart(file, tmp_path):
    fi.load(file, preprocessing={"size": 48}).save(tmp_path / "sized")
    with pytest.raises(fi.UserError, match=re.escape("not stated: --mean, --std)")):
        fi.load(tmp_path / "sized").preprocess([])
    model = fi.load(tmp_path / "sized", preprocessing={"mean": MEAN, "std": STD})
    assert model.preprocessing == STATED
    whole = fi.Preprocessing(48)
    assert fi.load(file, preprocessing=whole).preprocessing == whole


def test_flags_are_stored_by_export_and_override_what_is_stored(file, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(NAMES))
    flags = "0.485,0.456,0.406", "0.229, 0.224, 0.225", str(tmp_path / "labels.txt"), 4095
    export(str(file), "safetensors", out := tmp_path / "out", 48, *flags)
    model = fi.load(out)
    assert (model.labels, model.preprocessing) == (NAMES, replace(STATED, white=4095))
    other = bulk.open_model(str(out), mean="0.5")
    assert other.preprocessing == replace(model.preprocessing, mean=(0.5,) * 3)
    for mean, message in {"a": "takes numbers", "0.1,0.2": "not 2", "127.5": "--mean 0.5"}.items():
        with pytest.raises(fi.UserError, match=message):
            bulk.open_model(str(out), mean=mean)


@pytest.mark.parametrize(
    "entries",
    [
        {"classes": list(NAMES), "image_size": 48, "mean": torch.tensor(MEAN), "std": STD},
        {"class_to_idx": {"cat": 1, "dog": 0, "owl": 2}, "classes": 3}
        | {"config": {"data": {"img_size": (48, 48), "mean": np.array(MEAN), "std": STD}}},
        {"idx_to_class": dict(enumerate(NAMES)), "mean": 0.93, "std": 0.01}
        | {"args": argparse.Namespace(input_size=[3, 48, 48], mean=MEAN, std=STD)},
        {
            "hyper_parameters": {
                "class_names": np.array(NAMES),
                "img_size": 48,
                "mean": MEAN,
                "std": STD,
            }
        },
    ],
)
def test_what_a_checkpoint_declares_is_used(entries, state, file):
    torch.save({"state_dict": state, **entries}, file)
    for model in (fi.load(file), fi.from_torch({"model": state, **entries})):
        assert (model.labels, model.preprocessing) == (NAMES, STATED)
    assert fi.load(file, labels=["a", "b", "c"]).labels == ("a", "b", "c")


def test_declarations_that_do_not_fit_are_named_and_can_be_replaced(state):
    checkpoint = {"model": state, "classes": ["a", "b"], "img_size": 48, "crop_pct": 1.15}
    with pytest.raises(fi.UserError, match=r"2 labels for a head of 3.*--labels"):
        fi.from_torch(checkpoint)
    with pytest.raises(fi.UserError, match=r"1\.15"):
        fi.from_torch(checkpoint, labels=NAMES).preprocess([])
    assert fi.from_torch(checkpoint, labels=NAMES, preprocessing=STATED).preprocessing == STATED


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("sides", [(33, 33), (40, 57)])
def test_a_timm_config_gives_timms_pixels(crop_mode, sides, file):
    config = {"input_size": (3, *sides), "test_input_size": (3, 64, 64), "crop_pct": 0.9}
    config |= {"crop_mode": crop_mode, "interpolation": "bicubic", "mean": MEAN, "std": STD}
    whole = {"architecture": "lenet", "label_names": NAMES, "pretrained_cfg": config}
    file.with_name("config.json").write_text(json.dumps(whole))
    fi.load(file).save(file.with_name("saved"))
    model = fi.load(file.with_name("saved"))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    for shape in [(50, 91, 3), (120, 47, 3), (20, 23, 3)]:
        picture = Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype="u1"))
        expected = transform(picture).permute(1, 2, 0)
        np.testing.assert_allclose(model.preprocess([picture])[0], expected, atol=1e-6)
    assert model.labels == NAMES


@pytest.mark.parametrize("other", [{"architecture": "resnet50"}, {"num_classes": 1000}])
def test_the_config_of_other_weights_is_passed_over(other, file):
    config = {"pretrained_cfg": {"input_size": [3, 48, 48], "mean": MEAN, "std": STD}, **other}
    file.with_name("config.json").write_text(json.dumps(config))
    with pytest.raises(fi.UserError, match="do not say"):
        fi.load(file).preprocess([])


def test_timms_args_yaml_describes_its_checkpoints_only(file):
    args = f"model: lenet\nimg_size: 48\ncrop_pct: null\nmean: {list(MEAN)}\nstd: {list(STD)}"
    file.with_name("args.yaml").write_text(args)
    assert fi.load(file).preprocessing != STATED
    assert fi.load(file.rename(file.with_name("averaged.pth"))).preprocessing == STATED


def test_timms_flags_default_to_what_timm_would_use():
    for architecture in ("inception_v3", "inception_v4", "inception_resnet_v2", "vgg16"):
        for name in [architecture, *timm.list_pretrained(f"{architecture}.*")]:
            args = {"model": name, "img_size": 128, "mean": None, "crop_pct": None}
            theirs = timm.data.resolve_data_config(args, timm.get_pretrained_cfg(name).to_dict())
            ours = declared.declared_in({"args": args}, architecture, 5, {}).preprocessing
            assert (ours["size"], ours["crop_fraction"]) == (128, theirs["crop_pct"])
            assert all(ours[key] == theirs[key] for key in ("mean", "std", "interpolation")), name


def test_transform_input_is_followed_where_known_and_asked_about_where_likely():
    state = random_reference("googlenet_torchvision").state_dict()
    args = argparse.Namespace(val_crop_size=224, val_resize_size=232, weights="DEFAULT")
    model = fi.from_torch({"model": state, "args": args})
    assert model.module.transform_input and model.preprocessing.short_side == 232
    usual = replace(RELEASED["googlenet_torchvision"], mean=MEAN, std=STD)
    assert replace(model.preprocessing, crop_fraction=0.875) == usual
    settings = {"pretrained": True, "image_size": 224, "mean": MEAN, "std": STD}
    with pytest.raises(fi.UserError, match="transform_input=True"):
        fi.from_torch({"state_dict": state, "hyper_parameters": settings}).preprocess([])


@pytest.mark.parametrize("mean", [MEAN, (0.6, 0.5, 0.3), None])
def test_the_refusals_lines_are_right_with_and_without_transform_input(mean, tmp_path):
    reference = random_reference("googlenet_torchvision")
    entries = {"image_size": 64, "mean": mean, "std": mean and STD}
    if mean:  # random filters are not pretrained ones
        assert (
            fi.from_torch({"model": reference.state_dict(), **entries}).preprocessing.mean == mean
        )
    filters = reference.conv1.conv.weight.data
    filters.copy_(filters.cumsum(-1) / 2)  # smooth, as learned ones are
    fi.from_torch({"model": reference.state_dict(), **entries}).save(tmp_path / "saved")
    with pytest.raises(fi.UserError, match="transform_input=True") as refusal:
        fi.load(tmp_path / "saved").preprocess([])
    lines = re.findall(r"--mean (\S+) --std (\S+)  \((.*)\)", str(refusal.value))
    assert len(lines) == 2
    image = torch.tensor((PICTURES / 255 - (mean or MEAN)) / STD).permute(0, 3, 1, 2)
    for *flags, case in lines:
        reference.transform_input = "transform_input=True" in case
        told = bulk.open_model(str(tmp_path / "saved"), None if mean else 64, *flags).preprocessing
        expected = reference._transform_input(image).permute(0, 2, 3, 1)
        np.testing.assert_allclose(told.normalise(PICTURES), expected, atol=1e-4)


def test_settings_go_by_the_names_that_tutorials_give_them(state):
    normalize = {"mean": [0, 0, 0], "std": [255, 255, 255]}
    config = {"crop_size": 48, "resize_size": 64, "normalize": normalize, "labels": list(NAMES)}
    model = fi.from_torch(({"config": config}, state))
    assert model.preprocessing == fi.Preprocessing(48, 0.75, mean=(0,) * 3, std=(1,) * 3)
    assert model.labels == NAMES
    features = {"input_size": 400, "output_size": 3, "mean": MEAN, "std": STD}
    with pytest.raises(fi.UserError, match="not the size"):
        fi.from_torch({"state_dict": state, **features}).preprocess([])


def test_arrays_may_lie_among_the_networks_own_keys(state):
    extras = {"best": np.float32(0.9), "prior": torch.ones(3), "classes": np.array(NAMES)}
    assert fi.from_torch({**state, **extras}).labels == NAMES
    with pytest.raises(fi.UserError, match="temperature"):
        fi.from_torch({**state, "temperature": torch.ones(1)})


def test_a_modules_head_may_end_in_a_softmax():
    reference = random_reference(lambda: NamedLeNet(3, 3))
    reference.fc3 = torch.nn.Sequential(reference.fc3, torch.nn.LogSoftmax(1))
    assert len(fi.from_torch(reference).labels) == 3
    assert isinstance(reference.fc3[1], torch.nn.LogSoftmax)
