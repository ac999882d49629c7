"""`accelerate` gives its function's gradients, on kernels wherever it can."""

import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flax_inception as fi
from flax_inception.compiler.cpu.target import current
from flax_inception.layers import AveragePool, Chain, Dense, Fork, LocalResponseNorm, MaxPool
from tests.compiler.cases import QUICK
from tests.compiler.test_accelerate import IMAGES, ResNet, calls, close, convolve
from tests.models.variables import random_variables

quick_jit = partial(jax.jit, compiler_options=QUICK)
NORM, WHOLE, SPLIT = fi.BatchNorm(), PartitionSpec(), PartitionSpec("batch")


def plain(function):
    return function


def score(results):
    """A loss to which each element matters in its own way."""
    leaves = jax.tree.leaves(results)
    return sum((y * np.cos(np.arange(y.size, dtype="f4")).reshape(y.shape)).sum() for y in leaves)


def on_kernels(lowered):
    return calls(lowered) >= 2 and "stablehlo.convolution" not in lowered.as_text()


def compare(make, *arguments, kernels=False, tolerance=5e-5):
    """`make(wrap)` is a function that has `wrap` somewhere inside it."""
    lowered = quick_jit(make(fi.accelerate)).lower(*arguments)
    assert on_kernels(lowered) or not kernels
    close(lowered.compile()(*arguments), quick_jit(make(plain))(*arguments), tolerance)


def gradient_of(function, argnums=(0, 1)):
    return lambda wrap: jax.grad(lambda *arguments: score(wrap(function)(*arguments)), argnums)


class Small(Chain):
    """Every kind of layer that has a backward pass."""

    def layers(self):
        yield fi.Conv(16, 3, 2, norm=NORM)
        yield fi.InceptionBlock(5, (8, 6), (4, 3), 7, NORM)
        yield AveragePool(3, 1, 1, count_padding=False)
        yield fi.Conv(4)
        yield LocalResponseNorm()
        yield MaxPool(3, 2)
        yield Dense(3)


class Fire(Chain):
    """As in SqueezeNet. Its forward pass has nothing that inference has not."""

    def layers(self):
        return [fi.Conv(8, 3), Fork([fi.Conv(8, 1)], [fi.Conv(8, 3)]), fi.Conv(4)]


class Tiny(Chain):
    def layers(self):
        return [fi.Conv(6, 3, 2, norm=NORM), MaxPool(3, 2), fi.Conv(4, 3)]


def training(module, train=True):
    """A function of the parameters and the images, and those parameters."""
    variables = random_variables(module, IMAGES.shape[1:])

    def apply(params, images):
        return module.apply({**variables, "params": params}, images, train, mutable="batch_stats")

    return apply, variables["params"]


APPLY, PARAMS = training(Tiny())


@pytest.mark.parametrize("train", [True, False])
def test_each_layers_gradient_and_the_new_statistics(train):
    apply, params = training(Small(), train)

    def step(wrap):
        def loss(params, images):
            logits, statistics = wrap(apply)(params, images)
            return score(logits), (logits, statistics)

        return jax.grad(loss, (0, 1), has_aux=True)

    compare(step, params, IMAGES, kernels=True)


@pytest.mark.parametrize("isa", ["", "avx2"])
@pytest.mark.parametrize("module", [Fire(), Small()], ids=["fire", "small"])
@pytest.mark.parametrize("train", [True, False])
def test_bfloat16_is_about_as_near_to_float32_as_xlas(module, train, isa, monkeypatch):
    """Also on a processor that has no instructions for it."""
    monkeypatch.setenv("FLAX_INCEPTION_ISA", isa if current().is_x86 else "")
    apply, params = training(module, train)
    gradient = gradient_of(lambda params, x: apply(params, x)[0].astype("f4") ** 2, 0)
    halves = IMAGES.astype(jnp.bfloat16)
    exact, ours, theirs = (
        np.concatenate([*map(np.ravel, jax.tree.leaves(quick_jit(gradient(wrap))(params, x)))])
        for wrap, x in [(plain, halves.astype("f4")), (fi.accelerate, halves), (plain, halves)]
    )
    assert np.linalg.norm(ours - exact) < 2 * np.linalg.norm(theirs - exact)


def test_stock_linen_layers():
    apply, params = training(ResNet())
    gradient = gradient_of(lambda params, x: apply(params, x)[0], 0)
    lowered = quick_jit(gradient(fi.accelerate)).lower(params, IMAGES)
    ours, theirs = lowered.compile()(params, IMAGES), quick_jit(gradient(plain))(params, IMAGES)
    for name in (f"Conv_{i}" for i in range(5)):  # batch norm cancels these, and leaves rounding
        assert abs(ours[name].pop("bias") - theirs[name].pop("bias")).max() < 1e-4
    assert on_kernels(lowered)
    close(ours, theirs, 1e-4)


def test_linens_running_averages_come_from_the_kernels_and_keep_their_gradient():
    apply, params = training(ResNet(), train=True)

    def step(wrap):
        def loss(params, images):
            logits, statistics = wrap(apply)(params, images)
            return score(logits), statistics

        return lambda params, images: jax.grad(loss, 1, has_aux=True)(params, images)

    compare(step, params, IMAGES, kernels=True, tolerance=1e-4)
    # XLA neither sums an activation again, nor makes zeros for its gradient.
    program = quick_jit(step(fi.accelerate)).lower(params, IMAGES).compile().as_text()
    made = re.findall(r"= f32\[4,9,7,16\]\S* ([\w-]+)\(", program)
    assert set(made) == {"get-tuple-element"}
    compare(gradient_of(lambda params, x: apply(params, x)[1], 1), params, IMAGES)


def test_an_nnx_network():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    conv = nnx.Conv(3, 8, (3, 3), use_bias=False, rngs=rngs)
    model = nnx.Sequential(conv, nnx.BatchNorm(8, rngs=rngs), nnx.relu)
    structure, params, rest = nnx.split(model, nnx.Param, ...)
    function = lambda params, x: nnx.merge(structure, params, rest, copy=True)(x)  # noqa: E731
    compare(gradient_of(function), params, IMAGES, kernels=True)


def test_a_large_mean_costs_no_more_digits_than_in_the_plain_network():
    conv = fi.Conv(5, 7, 1, 0, norm=NORM, relu=False)
    variables = random_variables(conv, (20, 19, 64))
    noise = np.random.default_rng(0).normal(size=(2, 20, 19, 64)).astype("f4")
    gradient = gradient_of(lambda v, x: conv.apply(v, x, True, mutable="batch_stats")[0], 0)
    fast, slow = jax.jit(gradient(fi.accelerate)), jax.jit(gradient(plain))
    for x in noise + 10, noise + 100, noise + 1000:
        with jax.enable_x64():
            exact = np.asarray(slow(variables, x.astype("f8"))["params"]["conv"]["kernel"])
        ours, theirs = (f(variables, x)["params"]["conv"]["kernel"] for f in (fast, slow))
        assert abs(ours - exact).max() <= 10 * abs(theirs - exact).max()


RNG = np.random.default_rng(2)
SHAPES = {
    "stem": (3, 3, 3, 8),
    "square": (3, 3, 8, 8),
    "point": (1, 1, 8, 5),
    "dense": (8, 3),
    "gain": (8,),
    "bias": (8,),
    "scalar": (),
}
WEIGHTS = {name: np.array(RNG.normal(size=shape) / 4, "f4") for name, shape in SHAPES.items()}


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defjvp(lambda x, t: (straight_through(*x), *t))


def square(y, w):
    return convolve(y, w["square"])


def in_bfloat16(y, w):
    """On whole numbers, which no rounding changes."""
    y, kernel = (a + lax.stop_gradient(jnp.rint(4 * a) - a) for a in (y.mean((1, 2)), w["dense"]))
    return jnp.dot(y.astype("bfloat16"), kernel.astype("bfloat16"), preferred_element_type="f4")


WIRING = {
    "shared weights": lambda y, w: square(nn.relu(square(y, w) + w["bias"]), w) + w["bias"],
    "a tensor used twice": lambda y, w: (y + y, jnp.concatenate([z := nn.relu(y), y, z], 3)),
    "outputs that are inputs": lambda y, w: (y, y, w["gain"], square(y, w)),
    "an unused output": lambda y, w: fi.accelerate(lambda y: (square(y, w), nn.relu(y)))(y)[1],
    "stop_gradient": lambda y, w: square(lax.stop_gradient(y), w) + y,
    "stopped weights": lambda y, w: square(y, lax.stop_gradient(w)) * w["gain"],
    "siblings": lambda y, w: [nn.relu(convolve(y, k * w["point"]) + w["scalar"]) for k in (1, -2)],
    "a gain after ReLU": lambda y, w: square(nn.relu(y) * w["gain"] + w["scalar"], w),
    "a gain after a pool": lambda y, w: nn.max_pool(y, (2, 2)) * w["gain"] - w["bias"],
    "pool, then 1x1": lambda y, w: nn.relu(
        convolve(nn.avg_pool(y, (3, 3), padding="SAME"), w["point"])
    ),
    "a residual of weights": lambda y, w: nn.relu(y + jnp.broadcast_to(w["bias"], y.shape)),
    "nested concatenations": lambda y, w: nn.relu(
        jnp.concatenate([jnp.concatenate([nn.relu(square(y, w)), y], 3), IMAGES], 3)
    ),
    "halves": lambda y, w: sum(jnp.split(nn.relu(square(y, w)), 2, 3)),
    "parts in another order": lambda y, w: square(
        jnp.concatenate([(z := jnp.split(y, [1, 4], 3))[2], nn.relu(z[1]), z[0]], 3), w
    ),
    "an unused part": lambda y, w: nn.max_pool(jnp.split(square(y, w), [3], 3)[1], (2, 2)),
    "a frozen gain": lambda y, w: nn.avg_pool(nn.relu(y) * lax.stop_gradient(w["gain"]), (2, 2)),
    "response norm": lambda y, w: square(LocalResponseNorm().apply({}, 30 * y), w),
    "a frozen gain after response norm": lambda y, w: nn.relu(
        LocalResponseNorm().apply({}, 90 * y) * lax.stop_gradient(w["gain"]) + w["bias"]
    ),
    "a dense layer": lambda y, w: nn.relu(y.mean((1, 2)) @ w["dense"] + w["bias"][:3]),
    "a known dense layer": lambda y, w: (
        y[:, :2, :2].reshape(4, -1) @ np.resize(WEIGHTS["dense"], (32, 5))
    ),
    "custom_vjp": lambda y, w: square(reversed_gradient(y), w),
    "custom_jvp": lambda y, w: square(straight_through(y), w),
    "maximum at a tie": lambda y, w: square(jnp.maximum(y - lax.stop_gradient(y), 0), w),
    "ReLU at zero": lambda y, w: y + nn.relu(y - lax.stop_gradient(y)),
    "integers": lambda y, w: square(y * (y > 0), w) * y.argmax(3)[..., None],
    "control flow": lambda y, w: lax.scan(lambda y, _: (square(y, w), None), y, length=2)[0],
}


@pytest.mark.parametrize("name", WIRING)
def test_wiring(name):
    compare(gradient_of(lambda w, x: WIRING[name](convolve(x, w["stem"]), w)), WEIGHTS, IMAGES)


def test_a_dense_layer_in_bfloat16():
    function = lambda w, x: in_bfloat16(convolve(x, w["stem"]) + 1, w)  # noqa: E731
    compare(gradient_of(function), WEIGHTS, IMAGES, kernels=True, tolerance=2**-6)


def test_known_weights_with_a_gradient_for_the_images():
    apply, params = training(Small(), train=False)
    compare(gradient_of(lambda x: apply(params, x)[0], 0), IMAGES)


@pytest.mark.parametrize("learner", ["Conv_0", "Conv_1"])
def test_frozen_parts(learner):
    def gradient(wrap):
        loss = lambda part, rest, x: score(wrap(APPLY)(rest | part, x)[0])  # noqa: E731
        return lambda params, x: jax.grad(loss)({learner: params[learner]}, params, x)

    compare(gradient, PARAMS, IMAGES, kernels=True)


@pytest.mark.parametrize("stopped", [False, True])
def test_what_is_frozen_in_an_inner_gradient_learns_in_the_outer_one(stopped):
    """As in meta-learning. Only the head is in the inner gradient."""

    def network(head, w, x):
        stem = w["stem"] + lax.stop_gradient(head.sum()) if stopped else w["stem"]
        y = nn.relu(convolve(x, stem)) * w["gain"]
        return jnp.sin((LocalResponseNorm().apply({}, 30 * y) / 30) * head)

    def gradient(wrap):
        inner = gradient_of(network, 0)(wrap)
        return jax.grad(lambda w, x: score(inner(w["bias"], w, x)))

    compare(gradient, WEIGHTS, IMAGES)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed, monkeypatch):
    monkeypatch.setattr("flax_inception.compiler.cpu.backend.cores", lambda: 1 + seed % 3)
    monkeypatch.setattr("flax_inception.compiler.cpu.schedule.MIN_THREAD_WORK", 1)

    class Random(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            rng, tensors = np.random.default_rng(seed), [fi.Conv(7, 3)(x)]
            for _ in range(14):
                a = tensors[-int(rng.integers(1, min(len(tensors), 3) + 1))]
                alike = [t for t in tensors if t.shape[:3] == a.shape[:3]]
                b, kind = alike[rng.integers(len(alike))], rng.integers(7)
                if kind < 3:
                    features, side, stride = map(
                        int, map(rng.choice, ([7, 20], [1, 1, 3], [1, 1, 2]))
                    )
                    norm, relu = NORM if kind == 0 else None, kind == 0 or rng.random() < 0.5
                    a = fi.Conv(features, side, stride, norm=norm, relu=relu)(a, train)
                elif kind == 3:
                    a = jnp.concatenate([a, b], 3)
                elif kind == 4:
                    a = nn.relu(a + b) if a.shape == b.shape else jnp.tanh(a)
                else:
                    a = (AveragePool(3, 1, 1, False) if kind == 5 else MaxPool(2, 2, "SAME"))(a)
                tensors.append(a)
            return tensors[-3:], tensors[7]

    apply, params = training(Random())
    compare(gradient_of(lambda params, x: apply(params, x)[0]), params, IMAGES, kernels=True)


def mean_loss(wrap):
    return lambda params, images: jnp.square(wrap(APPLY)(params, images)[0] - 1).mean()


@pytest.fixture(scope="module")
def expected():
    return quick_jit(jax.grad(mean_loss(plain)))(PARAMS, IMAGES)


def shared_loss(params, images, groups=None):
    with fi.across_devices("batch", groups):
        return mean_loss(fi.accelerate)(params, images)


def shared_gradient(params, images, groups=None):
    return lax.pmean(jax.grad(shared_loss)(params, images, groups), "batch")


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("batch",), (kind,))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map_runs_kernels_and_equals_one_device(expected, check_vma, inside):
    loss = lambda params, images: lax.pmean(shared_loss(params, images), "batch")  # noqa: E731
    specs = {"in_specs": (WHOLE, SPLIT), "out_specs": WHOLE, "check_vma": check_vma}
    mapped = partial(jax.shard_map, mesh=mesh_of(), **specs)
    if inside:
        gradient = mapped(jax.grad(loss) if check_vma else shared_gradient)
    else:
        gradient = jax.grad(mapped(loss))
    lowered = quick_jit(gradient).lower(PARAMS, IMAGES)
    assert on_kernels(lowered)
    close(lowered.compile()(PARAMS, IMAGES), expected, 5e-5)


@pytest.mark.parametrize("groups", [None, [[0, 1], [2, 3]]])
def test_pmap_runs_kernels_and_each_group_is_one_batch(groups):
    mapped = jax.pmap(partial(shared_gradient, groups=groups), "batch", in_axes=(None, 0))
    lowered = mapped.lower(PARAMS, IMAGES[:, None])
    assert on_kernels(lowered)
    batches = IMAGES.reshape(len(groups or [0]), -1, *IMAGES.shape[1:])
    loss = lambda params: sum(mean_loss(plain)(params, x) for x in batches) / len(batches)  # noqa: E731
    found = jax.tree.map(lambda g: np.asarray(g)[0], mapped(PARAMS, IMAGES[:, None]))
    close(found, quick_jit(jax.grad(loss))(PARAMS), 5e-5)


def test_vmap_with_an_axis_name(expected):
    mapped = jax.vmap(shared_gradient, (None, 0), None, axis_name="batch")
    close(quick_jit(mapped)(PARAMS, IMAGES[:, None]), expected, 5e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_that_the_compiler_shards_is_left_to_it(expected, kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        images = jax.device_put(IMAGES, NamedSharding(mesh, SPLIT))
        params = jax.device_put(PARAMS, NamedSharding(mesh, WHOLE))
        lowered = quick_jit(jax.grad(mean_loss(fi.accelerate))).lower(params, images)
        assert not calls(lowered)
        close(lowered.compile()(params, images), expected, 5e-5)


def test_exports_and_other_platforms_get_no_kernel(expected):
    gradient = jax.jit(jax.grad(mean_loss(fi.accelerate)))
    exported = jax.export.export(gradient)(PARAMS, IMAGES)
    assert "flax_inception_" not in exported.mlir_module()
    close(quick_jit(exported.call)(PARAMS, IMAGES), expected, 5e-5)
    for platform in "cuda", "tpu":
        assert not calls(gradient.trace(PARAMS, IMAGES).lower(lowering_platforms=(platform,)))


def along(loss):
    """The loss on a plane through its arguments."""

    def moved(t, params, x):
        return loss(jax.tree.map(lambda p: p + t[0] * jnp.cos(9 * p), params), x + t[1] * x[::-1])

    return moved


def scanned(loss):
    return lambda p, x: lax.scan(lambda s, x: (s + loss(p, x), None), 0.0, jnp.stack([x, -x]))[0]


ORIGIN = np.zeros(2, "f4")
TRANSFORMS = {
    "jvp": lambda f: lambda p, x: jax.jvp(f, (p, x), (p, x[::-1])),
    "jacfwd": lambda f: partial(jax.jacfwd(along(f)), ORIGIN),
    "hessian": lambda f: partial(jax.hessian(along(f)), ORIGIN),
    "grad of grad": lambda f: jax.grad(lambda p, x: score(jax.grad(f, 1)(p, x))),
    "grad of jvp": lambda f: jax.grad(lambda p, x: jax.jvp(partial(f, p), [x], [x[::-1]])[1]),
    "linearize": lambda f: lambda p, x: jax.linearize(f, p, x)[1](p, x[::-1]),
    "vmap of grad": lambda f: lambda p, x: jax.vmap(jax.grad(f), (None, 0))(p, jnp.stack([x, -x])),
    "grad of vmap": lambda f: jax.grad(lambda p, x: jax.vmap(f, (None, 0))(p, x[:, None]).sum()),
}
ON_KERNELS = {
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(scanned(f)),
    "jit": lambda f: jax.grad(jax.jit(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS | ON_KERNELS)
def test_transformations(name):
    transform = (TRANSFORMS | ON_KERNELS)[name]
    compare(lambda wrap: transform(mean_loss(wrap)), PARAMS, IMAGES, kernels=name in ON_KERNELS)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert on_kernels(jax.jit(jax.grad(mean_loss(fi.accelerate))).lower(PARAMS, IMAGES))


def test_remat_inside_keeps_the_kernels_and_saves_no_activation(expected):
    loss = mean_loss(lambda apply: fi.accelerate(jax.checkpoint(apply)))
    lowered = quick_jit(jax.grad(loss)).lower(PARAMS, IMAGES)
    assert on_kernels(lowered)
    close(lowered.compile()(PARAMS, IMAGES), expected, 5e-5)
    saved = jax.eval_shape(lambda params, x: jax.vjp(loss, params, x)[1], PARAMS, IMAGES)
    assert (4, 9, 7, 6) not in [leaf.shape for leaf in jax.tree.leaves(saved)]


def test_without_jit(expected):
    close(jax.grad(mean_loss(fi.accelerate))(PARAMS, IMAGES), expected, 5e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_x64(dtype):
    with jax.enable_x64():
        gradient = lambda wrap: jax.grad(mean_loss(wrap))  # noqa: E731
        compare(gradient, PARAMS, IMAGES.astype(dtype), kernels=dtype == "float32")
