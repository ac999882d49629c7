"""The `train` command."""

import logging
import os
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

from typer import Exit, Option

from ..errors import UserError
from ..reports.text import printable
from . import bulk


def _option(help: str, metavar: str = "N") -> Any:
    return Option(help=help, metavar=metavar, show_default=False)


Count = int | None
Number = float | None
Text = str | None
Switch = bool | None


def train(
    model: Annotated[Text, _option("The architecture; by default the recipe's.", "NAME")] = None,
    data: Annotated[
        str, _option("digits (the default), a folder, a CSV file, synthetic or tfds:NAME.", "DATA")
    ] = "digits",
    out: Annotated[Text, _option("The run folder; by default runs/MODEL-DATA.", "RUN")] = None,
    recipe: Annotated[
        Text,
        _option(
            "modern, small_images, digits, fashion_mnist, linear_probe, fine_tune, large_batch, "
            "googlenet or inception_v3; by default one that suits the data. "
            "The options below override it.",
            "NAME",
        ),
    ] = None,
    weights: Annotated[Text, _option("A tag, run or weights file to fine-tune.", "MODEL")] = None,
    freeze: Annotated[Switch, _option("Train the new head alone, or every layer.", "")] = None,
    train_from: Annotated[
        Text, _option("Train this layer of --weights, and those after it.", "LAYER")
    ] = None,
    train_batch_norm: Annotated[
        Switch, _option("Update the batch statistics of --weights, which by default stay.", "")
    ] = None,
    mean: bulk.Mean = None,
    std: bulk.Std = None,
    labels: bulk.Labels = None,
    white: bulk.White = None,
    epochs: Annotated[Number, _option("The length of the run. More extend a finished one.")] = None,
    steps: Annotated[Count, _option("The length of the run, in place of --epochs.")] = None,
    batch_size: Annotated[Count, _option("The global batch, over all devices and hosts.")] = None,
    image_size: Annotated[Count, _option("The side of the network's input.")] = None,
    precision: Annotated[Text, _option("float32, or bfloat16 for mixed precision.", "P")] = None,
    seed: Annotated[Count, _option("Decides the initial weights and all random draws.")] = None,
    optimiser: Annotated[Text, _option("sgd, rmsprop, adamw, lamb or lars.", "NAME")] = None,
    learning_rate: Annotated[Number, _option("The schedule's highest rate.", "X")] = None,
    backbone_factor: Annotated[
        Number, _option("Pretrained layers' share of that rate; in fine_tune, 0.1.", "X")
    ] = None,
    weight_decay: Annotated[Number, _option("The decay of the kernels.", "X")] = None,
    clip: Annotated[Number, _option("The largest global norm of the gradient.", "X")] = None,
    label_smoothing: Annotated[Number, _option("The share spread over all classes.", "X")] = None,
    class_weights: Annotated[
        Text, _option("Make each class count the same in the loss, however rare.", "balanced")
    ] = None,
    averaging: Annotated[Number, _option("The decay of the weights' EMA; 0 for none.", "X")] = None,
    aux_heads: Annotated[Switch, _option("Train with the auxiliary heads, or without.", "")] = None,
    aux_weight: Annotated[Number, _option("What each auxiliary head's loss counts.", "X")] = None,
    width: Annotated[Number, _option("Multiplies a GoogLeNet's channels.", "X")] = None,
    dropout: Annotated[Number, _option("The dropout rate before the classifier.", "X")] = None,
    accumulate: Annotated[Count, _option("Gradient accumulation over N microbatches.")] = None,
    norm_group: Annotated[Count, _option("Take batch statistics over N devices, not all.")] = None,
    hold_out: Annotated[
        Number, _option("Validate on this share of the training split, to choose settings.", "X")
    ] = None,
    devices: Annotated[Count, _option("Local devices to use; a CPU makes that many.")] = None,
    log_every: Annotated[int, _option("Between metrics; by default 10.", "STEPS")] = 10,
    evaluate_every: Annotated[
        Count, _option("Between evaluations; by default as suits the run's length.", "STEPS")
    ] = None,
    checkpoint_every: Annotated[
        Count, _option("Between checkpoints; by default 1000, or 50000 in linear_probe.", "STEPS")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Write a JAX trace of five steps to RUN/tensorboard.")
    ] = False,
    coordinator: Annotated[
        Text, _option("Process 0's address, or auto for JAX's cluster detection.", "HOST:PORT")
    ] = None,
    processes: Annotated[Count, _option("The number of processes in the job.")] = None,
    process_id: Annotated[Count, _option("This process's place, from 0.", "I")] = None,
) -> None:
    """Train or fine-tune a network.

    The same command resumes a run that was stopped.

    \b
    Examples:
      flax-inception train --model lenet --data digits
      flax-inception train --weights inception_v3.tv_in1k --data photos/
    """
    arguments = dict(locals())  # all but these few go to `train` under their own names
    options = {name: arguments.pop(name) for name in ("aux_heads", "width", "dropout")}
    cluster = [arguments.pop(name) for name in ("coordinator", "processes", "process_id")]
    stated = [arguments.pop(name) for name in ("mean", "std", "labels")]
    if weights is None and any(value is not None for value in stated):
        raise UserError("--mean, --std and --labels describe --weights. Give those too.")
    if coordinator is None and (processes is not None or process_id is not None):
        raise UserError("--processes and --process-id need --coordinator HOST:PORT.")
    if devices is not None and devices < 1:
        raise UserError(f"--devices must be at least 1, not {devices}.")

    from ..compiler import platforms
    from ..training import hosts, job

    platforms.setup(devices)
    _silence_orbax()
    with ExitStack() as in_a_pod:
        if coordinator is not None:
            hosts.join(*cluster)
            in_a_pod.enter_context(_output_as_progress())
            in_a_pod.enter_context(_leaving_at_once())
        if weights is not None:
            arguments["weights"] = bulk.open_model(weights, image_size, mean, std, labels, white)
        given = {name: value for name, value in options.items() if value is not None}
        result = job.train(**arguments, options=given, weights_origin=weights)

    if hosts.is_first():
        folder = str(result.folder).removeprefix(os.getcwd() + os.sep)  # noqa: PTH109
        print(f"Accuracy: {result.top1:.2%} on {result.count:,} held-out images")
        print(f"Run:      {folder}")
        print(f"Report:   {folder}/report.html")
        print(f"Try next: {_evaluate_command(folder, data)}")
    if result.unreadable:
        print(f"Unreadable images left out: {len(result.unreadable)}", file=sys.stderr)
        raise Exit(1)


def _evaluate_command(folder: str, data: str) -> str:
    """To run on one worker. There, starting a pod's TPUs would wait for all the other hosts."""
    import jax

    alone = jax.process_count() == 1 or jax.default_backend() == "gpu"
    command = shlex.join(["flax-inception", "evaluate", folder, data])
    return command if alone else f"JAX_PLATFORMS=cpu {command}"


def _silence_orbax() -> None:
    """When a save fails, Orbax logs tracebacks, and so does each write that it leaves behind.
    The failure itself is still raised."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    usual = sys.unraisablehook

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = report


@contextmanager
def _output_as_progress() -> Iterator[None]:
    """Gloo announces its connections on standard output, from C++. That is for results."""
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)


@contextmanager
def _leaving_at_once() -> Iterator[None]:
    """End this process on any failure. An ordinary exit would wait for the job's other processes,
    while they wait for this one."""
    from jax.errors import JaxRuntimeError

    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | OSError):
            print(f"Error: {printable(str(error))}", file=sys.stderr)
        elif isinstance(error, JaxRuntimeError) or "Gloo" in str(error):
            print(
                "Error: the job cannot go on, most likely because another of its processes has "
                "ended. The same commands resume from the last checkpoint. "
                f"JAX reported: {str(error).splitlines()[0]}",
                file=sys.stderr,
            )
        else:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
