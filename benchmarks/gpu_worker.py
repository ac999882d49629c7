"""The programs that `gpu.py` starts. Each prints a summary last, or serves as a contender."""

import json
import sys
from pathlib import Path

import contenders

MIN_TOP1 = 0.97  # on the digits, where a CPU reaches 0.99


def digits(folder, tiny=False):
    import jax

    import flax_inception as fi

    result = fi.train("lenet" if tiny else None, "digits", folder, quiet=True)
    print(f"top-1 {result.top1:.3f} on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    sys.exit(not result.top1 >= (0.5 if tiny else MIN_TOP1))


def prepare(folder, network, batch):
    import jax

    jax.config.update("jax_platforms", "cpu")  # it only draws weights
    folder.mkdir()
    print(f"{contenders.prepare(folder, network, int(batch), None)['macs']:,} multiply-adds")


def compare(folder):
    import flax_inception as fi

    comparison = fi.compare(fi.load(folder / "model.safetensors"))
    print(comparison)
    sys.exit(not comparison.agrees)


def serve(folder, batch, work, mode):
    replies, sys.stdout = sys.stdout, sys.stderr  # the libraries print too

    def run(library, mode):
        contenders.serve(reply, folder, int(batch), library, work, "bfloat16", mode)

    def reply(message):
        print(json.dumps(message), file=replies, flush=True)

    if mode == "torch.compile":
        run("PyTorch", "compile")
    elif mode.startswith("no-"):
        from flax_inception.compiler.rewrites import without

        with without(mode.removeprefix("no-")):
            run("ours", "")
    else:
        run("ours", "plain" if mode == "plain" else "")


if __name__ == "__main__":
    programs = {program.__name__: program for program in (digits, prepare, compare, serve)}
    programs[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
