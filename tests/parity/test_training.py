"""Gradients, and the weights and running statistics after three steps, equal PyTorch's.

All in float64: in float32, the gradient of a whole untrained network moves by 2% when its batch is
merely reordered.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_inception.inference.load import from_torch
from flax_inception.layers import AUX_LOGITS, Dense
from flax_inception.models import alexnet, googlenet, inception_v3, vgg
from flax_inception.weights.layout import architecture_slots, slots
from tests.parity.references import (
    BUILDERS,
    CLASSES,
    PaperHead,
    nn,
    random_reference,
    torch,
    torchvision,
)

SIZES = {
    "lenet": (33, 35),
    "alexnet": (63, 67),
    "vgg16": (33, 35),
    "googlenet": (45, 67),
    "googlenet_torchvision": (45, 67),
    "inception_v2": (63, 63),
    "inception_v3": (75, 107),
    "inception_v4": (75, 107),
    "inception_resnet_v2": (75, 107),
}
InceptionAux = torchvision.models.inception.InceptionAux
RATE, MOMENTUM, DECAY, AUX_WEIGHT = 1e-5, 0.9, 1e-2, 0.3


@pytest.fixture(autouse=True)
def fresh_layouts():
    """These tests narrow AlexNet and VGG-16, so no layout may pass between them and others."""
    architecture_slots.cache_clear()
    yield
    architecture_slots.cache_clear()


def assert_close(layout, ours, theirs, what):
    """Each array within 1e-9 of its own largest value.

    A gradient that is zero but for rounding, as of a bias before batch norm, has no scale of its
    own, so no array's counts as less than 1e-4 of the largest.
    """
    ours = flatten_dict(ours)
    assert {layout[key].path for key in theirs} == ours.keys()
    scales = {key: max(value.max().item(), -value.min().item()) for key, value in theirs.items()}
    floor = 1e-4 * max(scales.values())
    errors = {}
    for key, expected in theirs.items():
        difference = layout[key].from_torch(expected.numpy()) - np.asarray(ours[layout[key].path])
        errors[key] = np.abs(difference, out=difference).max() / max(scales[key], floor)
    assert {key: error for key, error in errors.items() if not error < 1e-9} == {}, what


def as_vector(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def as_tree(vector, like):
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(np.asarray(vector), np.cumsum([leaf.size for leaf in leaves[:-1]]))
    return structure.unflatten(
        [p.reshape(leaf.shape) for p, leaf in zip(parts, leaves, strict=True)]
    )


def loss_and_gradients(module):
    def loss(params, statistics, images, labels):
        variables = {"params": params, **statistics}
        logits, changed = module.apply(variables, images, True, mutable=[*statistics, AUX_LOGITS])
        main, *auxiliary = (
            optax.softmax_cross_entropy_with_integer_labels(each, labels).mean()
            for each in [logits, *jax.tree.leaves(changed.pop(AUX_LOGITS, {}))]
        )
        return main + AUX_WEIGHT * sum(auxiliary), changed

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def torch_loss(reference, images, labels):
    outputs = reference(torch.tensor(images).permute(0, 3, 1, 2).contiguous())
    main, *auxiliary = (
        nn.functional.cross_entropy(each, torch.tensor(labels))
        for each in (outputs if isinstance(outputs, tuple) else [outputs])
        if each is not None
    )
    return main + AUX_WEIGHT * sum(auxiliary)


def training_pair(name, monkeypatch):
    """A model and its reference, in float64 and without dropout."""

    def build():
        reference = BUILDERS[name]()
        if name == "inception_v3":
            reference.AuxLogits = None  # it needs 299 pixels, and has a test of its own below
        if name in ("alexnet", "vgg16"):  # hidden layers 4,096 wide would take gigabytes
            for place, layer in enumerate(reference.classifier):
                if isinstance(layer, nn.Linear):
                    sides = layer.in_features, layer.out_features
                    reference.classifier[place] = nn.Linear(
                        *(64 if n == 4096 else n for n in sides)
                    )
        return reference

    for model_file in (alexnet, vgg):
        monkeypatch.setattr(model_file, "Dense", lambda _, **options: Dense(64, **options))
    reference = random_reference(build).double().train()
    for layer in reference.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, nn.BatchNorm2d):
            # With half of all units off, a deep random network magnifies rounding a millionfold.
            layer.bias.data += 1
    model = from_torch(
        reference.state_dict(), transform_input=getattr(reference, "transform_input", False)
    )
    rates = {rate: 0.0 for rate in ("dropout", "aux_dropout") if hasattr(model.module, rate)}
    return replace(model, module=model.module.clone(**rates)), reference


@pytest.mark.parametrize("name", SIZES)
def test_three_steps_equal_pytorch(name, monkeypatch):
    model, reference = training_pair(name, monkeypatch)
    module = model.module
    layout = slots(name, module, model.preprocessing.shape)
    theirs = torch.optim.SGD(reference.parameters(), RATE, MOMENTUM, weight_decay=DECAY)
    ours = optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE, MOMENTUM))

    @partial(jax.jit, donate_argnums=(1, 2))
    def update(vector, gradient, state):  # on one vector, which leaves one kernel to compile
        updates, state = ours.update(gradient, state, vector)
        return optax.apply_updates(vector, updates), state

    random = np.random.default_rng(0)
    statistics = dict(model.variables)
    params = statistics.pop("params")
    with jax.enable_x64():
        vector = as_vector(params)
        state, differentiate = ours.init(vector), loss_and_gradients(module)
        for step in range(3):
            images = random.normal(size=(2, *SIZES[name], model.preprocessing.shape[-1]))
            labels = random.integers(CLASSES, size=2)
            theirs.zero_grad()
            expected = torch_loss(reference, images, labels)
            expected.backward()
            (loss, statistics), gradients = differentiate(
                params, jax.device_get(statistics), images, labels
            )
            assert float(loss) == pytest.approx(expected.item(), rel=1e-9)
            if step == 0:
                torch_gradients = {key: value.grad for key, value in reference.named_parameters()}
                assert_close(layout, {"params": gradients}, torch_gradients, "gradient")
            theirs.step()
            vector, state = update(vector, as_vector(gradients), state)
            params = as_tree(vector, params)
        final = {key: value for key, value in reference.state_dict().items() if key in layout}
        assert_close(layout, {"params": params, **statistics}, final, "value")


@pytest.mark.parametrize(
    ("head", "builder", "side"),
    [
        (
            googlenet.AuxiliaryHead(CLASSES, 128, 1024, 0.0, None, (5, 3)),
            partial(PaperHead, 16),
            14,
        ),
        (inception_v3.AuxiliaryHead(CLASSES), partial(InceptionAux, 16, CLASSES), 17),
    ],
    ids=["googlenet", "inception_v3"],
)
def test_auxiliary_head_equals_pytorch_on_the_papers_grid(head, builder, side):
    reference = random_reference(builder).double().train()
    layout, state = slots("", head, (side, side, 16)), reference.state_dict()
    variables = {
        slot.path: slot.from_torch(state[key].numpy().copy()) for key, slot in layout.items()
    }
    variables = unflatten_dict(variables)
    features, labels = np.random.default_rng(0).normal(size=(4, side, side, 16)), np.arange(4)

    def loss(params):
        _, sown = head.apply(variables | {"params": params}, features, True, mutable=AUX_LOGITS)
        [logits] = jax.tree.leaves(sown)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    torch_loss(reference, features, labels).backward()
    with jax.enable_x64():
        gradients = jax.jit(jax.grad(loss))(variables["params"])
    expected = {key: value.grad for key, value in reference.named_parameters()}
    assert_close(layout, {"params": gradients}, expected, "gradient")
