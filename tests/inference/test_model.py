import dataclasses
import io
import pickle
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from flax_inception.data.crops import crops
from flax_inception.data.images import UnreadableImage
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.errors import UserError
from flax_inception.inference import bulk
from flax_inception.inference import model as model_file
from flax_inception.inference.ensemble import Ensemble
from flax_inception.inference.explain import activation_maps
from flax_inception.inference.model import Model
from tests.data.pictures import fill, photo
from tests.inference.small_models import LABELS, plain_logits, probabilities, small_model

PHOTOS = [photo(seed=seed) for seed in range(10)]


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.fixture(scope="module")
def centres(model):
    return [model.preprocessing.crop(image) for image in PHOTOS]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """So that ten photos make two full batches and a padded one."""
    monkeypatch.setattr(bulk, "batch_size", lambda size, crops: 4)


def test_logits_keep_the_order_across_batches(model, centres):
    np.testing.assert_allclose(model.logits(PHOTOS), plain_logits(model, centres), atol=1e-5)


def test_every_form_of_input_gives_the_same_batch(model, tmp_path):
    paths, expected = fill(tmp_path, ["a.png", "b/c.png"]), model.preprocess(PHOTOS[:2])
    assert expected.shape == (2, 16, 16, 3) and expected.dtype == np.float32
    arrays = np.stack(PHOTOS[:2])
    lists = [paths, map(str, paths), np.array(list(map(str, paths))), map(Image.open, paths)]
    for images in [*lists, tmp_path, arrays, list(arrays), jnp.asarray(arrays)]:
        np.testing.assert_array_equal(model.preprocess(images), expected)
    data = paths[0].read_bytes()
    uploads = io.BytesIO(data), [io.BytesIO(data)]
    for image in (paths[0], str(paths[0]), data, *uploads, PHOTOS[0], arrays[0]):
        np.testing.assert_array_equal(model.preprocess(image), expected[:1])


def test_no_pictures_give_no_rows(model):
    assert model.predict([]) == []
    assert (model.logits([]).shape, model.embed([]).shape) == ((0, 7), (0, 16))


def test_predictions_are_the_likeliest_classes(model, centres):
    for found, expected in zip(
        model.predict(PHOTOS, 3), probabilities(model, centres), strict=True
    ):
        best = np.argsort(-expected)[:3]
        assert [(p.index, p.label) for p in found] == [(i, LABELS[i]) for i in best]
        assert [p.probability for p in found] == pytest.approx(expected[best], abs=1e-5)
    assert len(model.predict(PHOTOS, top=99)[0]) == len(LABELS)


def test_the_embedding_is_what_the_classifier_reads(model):
    head = model.variables["params"]["fc"]
    logits = model.embed(PHOTOS) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(logits, model.logits(PHOTOS), atol=1e-5)


def in_class_order(predictions):
    return [[p.probability for p in sorted(row)] for row in predictions]


@pytest.mark.parametrize("count", [10, 144])
def test_crops_average_probabilities(model, count):
    views = [crops(image, model.preprocessing, count) for image in PHOTOS[:5]]
    expected = [probabilities(model, view).mean(0) for view in views]
    found = model.predict(PHOTOS[:5], top=7, crops=count)
    np.testing.assert_allclose(in_class_order(found), expected, atol=1e-5)


def test_an_ensemble_averages_probabilities_each_with_its_own_preprocessing(model):
    members = [model, small_model(size=20, seed=1)]
    each = [probabilities(m, [m.preprocessing.crop(image) for image in PHOTOS]) for m in members]
    found = Ensemble(members).predict(PHOTOS, top=7)
    np.testing.assert_allclose(in_class_order(found), np.mean(each, 0), atol=1e-5)
    with pytest.raises(UserError, match="same classes"):
        Ensemble([model, dataclasses.replace(model, labels=LABELS[::-1])])
    with pytest.raises(UserError, match="loaded models"):
        Ensemble(["inception_v3.tv_in1k"])


def test_an_activation_map_averages_to_its_logit_and_finds_the_object(model):
    classes = [0, 1, 2, 3]
    maps = activation_maps(model, PHOTOS[:4], classes)
    np.testing.assert_allclose(maps.mean((1, 2)), model.logits(PHOTOS)[classes, classes], atol=1e-5)

    pictures = np.full((4, 18, 18, 3), 128, np.uint8)
    pictures[1:, :3, -3:] = 255
    maps = activation_maps(model, pictures, [0] * 4)
    changed = np.argwhere(np.abs(maps[1] - maps[0]) > 1e-5)
    assert len(changed) and (changed[:, 0] <= 1).all() and (changed[:, 1] >= 2).all()


def test_an_unreadable_picture_never_shifts_the_rows(model, tmp_path):
    paths = fill(tmp_path, ["a.png", "b.png", "c.png", "d.png"])
    expected = model.predict(paths)
    paths[1].write_bytes(b"")
    for entry in (model.predict, model.logits, model.embed, model.preprocess):
        with pytest.raises(UnreadableImage, match=r"b\.png: empty"):
            entry(paths)
    with pytest.warns(UserWarning, match=r"b\.png"):
        found = dict(model.predict_each(paths))
    assert found == {str(paths[i]): expected[i] for i in (0, 2, 3)}


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((2, 3, 16, 16), np.uint8), "channels-first"),
        ([np.zeros((3, 16, 16), np.uint8)], "channels-first"),
        (np.full((2, 16, 16, 3), 200, np.float32), "must be uint8"),
        ([np.zeros((16, 16, 3), int)], "must be uint8"),
        (np.zeros((9, 16, 16), np.uint8), "also when they are grey"),
        ([np.zeros((0, 16, 3), np.uint8)], "not .0, 16, 3."),
        ([None], "not a NoneType"),
        (7, "not a int"),
    ],
)
def test_wrong_pictures_get_a_message_from_every_entry(model, images, message):
    for entry in (model.predict, model.logits, model.embed, model.preprocess):
        with pytest.raises(UserError, match=message):
            entry(images)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.zeros((2, 3, 16, 16), np.float32), "channels-first"),
        (np.full((2, 16, 16, 3), 200, np.float32), "0 to 255"),
        (np.full((2, 16, 16, 3), np.nan, np.float32), "from nan"),
        (np.zeros((2, 16, 16, 3), np.int32), "not int32"),
        (np.zeros((16, 16, 3), np.float32), r"\[N, H, W, 3\]"),
        (np.zeros((2, 16, 16, 1), np.float32), r"\[N, H, W, 3\]"),
        (np.zeros((2, 0, 16, 3), np.float32), r"\[N, H, W, 3\]"),
    ],
)
def test_a_wrong_batch_gets_a_message(model, batch, message):
    for form in (batch, jnp.asarray(batch)):
        with pytest.raises(UserError, match=message):
            model.compile()(form)
    with pytest.raises(UserError):
        model.compile("int8", calibration=batch)


def test_the_compiled_function_takes_batches_but_not_pictures(model, centres):
    run, batch = model.compile(), model.preprocess(PHOTOS[:4])
    for form in (batch, batch.astype(np.float64), jnp.asarray(batch)):
        np.testing.assert_allclose(run(form), plain_logits(model, centres[:4]), atol=1e-5)
    assert run(np.random.default_rng(0).normal(size=batch.shape)).shape == (4, 7)
    for wrong in (["cat.jpg"], np.stack(centres)):
        with pytest.raises(UserError, match=r"model\.preprocess"):
            run(wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top": 0}, "at least 1"), ({"crops": 0}, "1, 10 or 144"), ({"precision": "fp16"}, "int8")],
)
def test_wrong_options_get_a_message(model, options, message):
    with pytest.raises(UserError, match=message):
        model.predict(PHOTOS, **options)


def test_compiling_happens_once_for_each_precision_and_calibration(monkeypatch):
    model, calls = small_model(), []

    def record(module, variables, precision, output, ranges):
        calls.append((precision, ranges))
        return mock.Mock(dispatch=lambda batch: np.zeros((len(batch), 7)))

    monkeypatch.setattr(model_file, "Compiled", record)
    monkeypatch.setattr(model_file.Model, "_ranges", lambda _, batch: batch)
    monkeypatch.setattr(model_file, "CALIBRATION_IMAGES", 4)
    model.predict(PHOTOS), model.logits(PHOTOS), model.compile()
    model.logits(PHOTOS, precision="int8")
    model.predict(PHOTOS[:3], precision="int8")
    model.compile("int8", model.preprocess(PHOTOS[::3]))
    model.compile("int8", PHOTOS)
    assert [precision for precision, _ in calls] == ["float32", "int8", "int8"]
    assert calls[1][1] is None  # never the pictures that it answers for
    np.testing.assert_array_equal(calls[2][1], model.preprocess(PHOTOS)[[0, 3, 6, 9]])


def test_a_changed_copy_does_not_reuse_the_compiled_function(model):
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.variables = {}
    assert model.logits(PHOTOS).any()
    zeros = jax.tree.map(np.zeros_like, model.variables)
    assert not dataclasses.replace(model, variables=zeros).logits(PHOTOS).any()


def test_a_used_model_can_be_sent_to_another_process(model):
    logits = model.logits(PHOTOS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).logits(PHOTOS), logits)


def test_a_users_module_predicts_in_inference_mode(model):
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dropout(0.5, deterministic=not train)(nn.Dense(7)(x.mean((1, 2))))

    variables = {"params": {"Dense_0": {"kernel": np.ones((1, 7), "f4"), "bias": np.ones(7, "f4")}}}
    grey = Preprocessing(8, mean=(0.5,), std=(0.5,))
    stored = dataclasses.replace(model.to_stored(), variables=variables, preprocessing=grey)
    with pytest.raises(UserError, match="module=YourModule"):
        Model.from_stored(stored)
    mine, white = Model.from_stored(stored, Mine()), np.full((9, 9, 3), 255, np.uint8)
    np.testing.assert_allclose(mine.logits(white), np.full((1, 7), 2))
    with pytest.raises(UserError, match="only logits"):
        mine.embed(white)
