"""`flax-inception compare`."""

from typing import Annotated, Literal

from typer import Argument, Exit, Option

from . import bulk


def compare(
    model: bulk.ModelName,
    images: Annotated[
        list[str] | None,
        Argument(metavar="[IMAGE_OR_FOLDER...]", help="The input. [default: seeded noise]"),
    ] = None,
    precision: Annotated[
        Literal["float32", "float64"], Option(help="The type that both frameworks compute in.")
    ] = "float32",
    tolerance: Annotated[
        float | None,
        Option(help="The largest relative error that agrees. [default: 1e-4; 1e-9 in float64]"),
    ] = None,
    train: Annotated[
        bool,
        Option("--train", help="Also training mode, running statistics and gradients, in float64."),
    ] = False,
    image_size: bulk.ImageSize = None,
    mean: bulk.Mean = None,
    std: bulk.Std = None,
    labels: bulk.Labels = None,
    white: bulk.White = None,
) -> None:
    """Check a model against PyTorch, layer by layer.

    The exit status is 1 if they differ.

    \b
    Example:
      flax-inception compare inception_v3.tv_in1k cat.jpg
    """
    from ..compiler import platforms

    platforms.setup()

    from ..inference import compare as comparing

    loaded = bulk.open_model(model, image_size, mean, std, labels, white)
    comparison = comparing.compare(
        loaded, images=images or None, precision=precision, tolerance=tolerance, train=train
    )
    print(comparison)
    if not comparison.agrees:
        raise Exit(1)
