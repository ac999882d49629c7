"""What the speed benchmark times: this package and its peers, each in a process of its own.

A contender is built from the files that `prepare` leaves in a folder. It is a function that does
one piece of work to the end, and returns the number of images and its logits or first loss.
"""

import importlib.util
import json
import math
import os
import resource
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

RATE, AUX_WEIGHT = 1e-4, 0.3
MACHINE = json.loads(os.environ.get("BENCHMARK_MACHINE", "{}"))  # as JAX sees it, for the peers


def prepare(folder, name, batch, size):
    """Write one network with seeded weights in each peer's format, and a batch for it."""
    import jax
    import torch

    import flax_inception as fi
    from flax_inception.models import ARCHITECTURES
    from flax_inception.weights.torch_modules import has_reference

    # Without dropout, both frameworks must find the same loss.
    options = {"aux_heads": ARCHITECTURES[name].keeps_aux_heads, "dropout": 0.0, "aux_dropout": 0.0}
    module = fi.create(
        name, **{k: v for k, v in options.items() if hasattr(ARCHITECTURES[name].module, k)}
    )
    halves = (0.5,) * module.channels
    preprocessing = fi.Preprocessing(size or module.image_size, mean=halves, std=halves)
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (batch, *preprocessing.shape), np.uint8)
    images = preprocessing.normalise(pixels)
    labels = rng.integers(0, module.num_classes, batch, np.int32)
    np.savez(folder / "batch.npz", pixels=pixels, images=images, labels=labels)

    variables = jax.device_get(jax.jit(module.init)(jax.random.key(0), images[:1]))
    model = fi.Model(module, variables, preprocessing, tuple(map(str, range(module.num_classes))))
    model.save(folder / "model.safetensors")
    if has_reference(model.to_stored()):
        reference = fi.to_torch(model)
        for layer in reference.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
        torch.save(reference, folder / "reference.pt")
    return {"macs": fi.count(module, preprocessing.shape).macs}


def ours(folder, batch, work, precision, mode):
    import jax

    import flax_inception as fi

    accelerated = mode != "plain"
    if accelerated and work == "train":
        fi.setup()
    model = fi.load(folder / "model.safetensors")
    if work == "train":
        return our_training(model, batch, precision, accelerated)
    if accelerated:
        run = model.compile(precision, batch["images"] if precision == "int8" else None)
    else:
        variables, apply = jax.device_put(model.variables), jax.jit(model.module.apply)

        def run(images):
            with fi.plain():
                return apply(variables, images.astype(precision))

    on_cpu = jax.default_backend() == "cpu"
    images = batch["images"] if on_cpu else jax.device_put(batch["images"])
    return lambda: (len(images), np.asarray(run(images)))


def our_training(model, batch, precision, accelerated):
    """The very calls that `fi.train` makes, less its data, logs and checkpoints."""
    import flax_inception as fi
    from flax_inception.training.data_parallel import DataParallel
    from flax_inception.training.devices import fit_to_devices
    from flax_inception.training.optimisers import optimiser

    size = len(batch["labels"])
    recipe = fi.Recipe(
        batch_size=size,
        precision=precision,
        optimiser="sgd",
        learning_rate=RATE,
        weight_decay=1e-4,
    )
    devices = fit_to_devices(recipe, None, chosen=True)[1]
    parallel = DataParallel(recipe, model.preprocessing, devices)
    loss_fn = partial(fi.classification_loss, aux_weight=AUX_WEIGHT)
    sgd = optimiser(recipe, examples=size * 1000)
    state = fi.TrainState.create(model.module, model.variables, sgd, loss_fn=loss_fn)
    state = parallel.replicate(state)
    sharded = parallel.shard((batch["pixels"], batch["labels"].astype(np.int32)))

    def train():
        nonlocal state
        with nullcontext() if accelerated else fi.plain():
            state, metrics, _ = parallel.train_step(state, sharded)
        return size, float(metrics["loss"])

    return train


def pytorch(folder, batch, work, precision, mode):
    import torch

    device = "cpu" if MACHINE["platform"] == "cpu" else "cuda"
    torch.set_num_threads(MACHINE["cores"])
    torch.backends.cudnn.benchmark = True
    layout = torch.contiguous_format if mode == "eager" else torch.channels_last
    net = torch.load(folder / "reference.pt", weights_only=False).to(device, memory_format=layout)
    images = torch.from_numpy(batch["images"]).permute(0, 3, 1, 2)
    images = images.to(device).contiguous(memory_format=layout)
    labels = torch.from_numpy(batch["labels"]).long().to(device)
    autocast = torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16")
    optimiser = torch.optim.SGD(net.parameters(), RATE, 0.9, weight_decay=1e-4, fused=True)
    net.train(work == "train")
    if mode == "compile":
        from torch._inductor import config

        config.freezing = work != "train"  # as an option of `compile`, Dynamo would not see it
        net = torch.compile(net, options={"triton.cudagraphs": device == "cuda"})

    def infer():
        with torch.no_grad(), autocast:
            return len(images), net(images).float().cpu().numpy()

    def train():
        optimiser.zero_grad()
        with autocast:
            heads = net(images)
            heads = heads if isinstance(heads, tuple) else (heads,)
            main, *auxiliary = (torch.nn.functional.cross_entropy(h, labels) for h in heads)
            loss = main + AUX_WEIGHT * sum(auxiliary)
        loss.backward()
        optimiser.step()
        return len(images), loss.item()

    return train if work == "train" else infer


def export(folder):
    """Write the reference as PyTorch exports it, for the runtimes."""
    import torch

    reference = torch.load(folder / "reference.pt", weights_only=False)
    images = torch.from_numpy(np.load(folder / "batch.npz")["images"]).permute(0, 3, 1, 2)
    options = {"input_names": ["images"], "dynamic_shapes": [{0: "batch"}]}
    torch.onnx.export(reference, (images.contiguous(),), folder / "reference.onnx", **options)
    return {}


def onnxruntime(folder, batch, work, precision, mode):
    import onnxruntime

    images, options = batch["images"].transpose(0, 3, 1, 2).copy(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = MACHINE["cores"]
    options.add_free_dimension_override_by_name("batch", len(images))
    session = onnxruntime.InferenceSession(
        folder / "reference.onnx", options, ["CPUExecutionProvider"]
    )
    return lambda: (len(images), session.run(None, {"images": images})[0])


def openvino(folder, batch, work, precision, mode):
    if importlib.util.find_spec("openvino_telemetry"):
        sys.exit("OpenVINO would report usage. First run: pip uninstall openvino-telemetry")
    import openvino

    # In streams, each core takes a share of the batch, as each of our threads does.
    images = batch["images"].transpose(0, 3, 1, 2).copy()
    shares = np.split(images, math.gcd(len(images), MACHINE["cores"]) if mode == "streams" else 1)
    core = openvino.Core()
    model = core.read_model(folder / "reference.onnx")
    model.reshape(shares[0].shape)
    if precision == "int8":
        import nncf

        model = nncf.quantize(model, nncf.Dataset(shares), subset_size=len(shares))
    floats = {"float32": "f32", "bfloat16": "bf16"}
    hint = {"INFERENCE_PRECISION_HINT": floats[precision]} if precision in floats else {}
    threads = {"NUM_STREAMS": str(len(shares)), "INFERENCE_NUM_THREADS": MACHINE["cores"]}
    compiled = core.compile_model(model, "CPU", hint | threads)
    requests = [compiled.create_infer_request() for _ in shares]

    def infer():
        for request, share in zip(requests, shares, strict=True):
            request.start_async(share, share_inputs=True)
        for request in requests:
            request.wait()
        return len(images), np.concatenate([r.get_output_tensor().data for r in requests])

    return infer


def matrix_rate():
    """The device, and the multiply-adds a second of its large matrix products."""
    import jax
    import jax.numpy as jnp

    rates, n = {}, 2048 if jax.default_backend() == "cpu" else 8192
    for precision, wide in ("float32", "float32"), ("bfloat16", "float32"), ("int8", "int32"):
        product = jax.jit(lambda a, wide=wide: jnp.dot(a, a, preferred_element_type=wide))
        matrix, times = jnp.ones((n, n), precision), []
        for _ in range(8):
            start = time.perf_counter()
            product(matrix).block_until_ready()
            times.append(time.perf_counter() - start)
        rates[precision] = n**3 / min(times)
    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "rates": rates,
    }


def peak_memory(library):
    """In bytes: the process's on a CPU, and the device's on a GPU."""
    if MACHINE["platform"] != "cpu":
        if library == "PyTorch":
            return sys.modules["torch"].cuda.max_memory_allocated()
        return sys.modules["jax"].local_devices()[0].memory_stats()["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def serve(reply, folder, images, library, *settings):
    """Give the first result, then work for as many seconds as each line that comes in says."""
    batch = {name: array[:images] for name, array in np.load(folder / "batch.npz").items()}
    work = LIBRARIES[library](folder, batch, *settings)
    reply({"output": np.asarray(work()[1], float).tolist(), "memory": peak_memory(library)})
    # From here on, the peak is the work's and not the compiler's.
    if sys.platform == "linux" and MACHINE["platform"] == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    for seconds in map(float, sys.stdin):
        work()  # a virtual machine takes idle memory back, which a job that runs on never sees
        done, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            done += work()[0]
        reply({"rate": done / elapsed, "memory": peak_memory(library)})


LIBRARIES = {"ours": ours, "PyTorch": pytorch, "ONNX Runtime": onnxruntime, "OpenVINO": openvino}

if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr  # the libraries print too

    def reply(message):
        print(json.dumps(message), file=replies, flush=True)

    match json.loads(sys.argv[1]):
        case ["prepare", folder, *arguments]:
            reply(prepare(Path(folder), *arguments))
        case ["export", folder]:
            reply(export(Path(folder)))
        case ["matrix_rate"]:
            reply(matrix_rate())
        case ["serve", folder, *arguments]:
            serve(reply, Path(folder), *arguments)
