"""`flax-inception export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..errors import UserError
from . import bulk


def export(
    model: bulk.ModelName,
    format: Annotated[
        Literal["safetensors", "stablehlo", "onnx"],
        Option(help="PyTorch's state dict, a serialised jax.export, or an ONNX graph."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")],
    image_size: bulk.ImageSize = None,
    mean: bulk.Mean = None,
    std: bulk.Std = None,
    labels: bulk.Labels = None,
    white: bulk.White = None,
    self_contained: Annotated[
        bool,
        Option(
            "--self-contained",
            help="Put normalisation and labels in the ONNX graph, which then takes uint8 pixels.",
        ),
    ] = False,
) -> None:
    """Write a model as ONNX, StableHLO or a state dict.

    \b
    Example:
      flax-inception export inception_v3.tv_in1k --format onnx --out v3.onnx
    """
    source, target = Path(model).expanduser(), out.expanduser()
    if source.is_file() and target.is_file() and target.samefile(source):
        raise UserError(f"{out} is the model itself. Give --out another name.")

    from ..compiler import platforms

    platforms.setup()

    from ..inference.export import export

    loaded = bulk.open_model(model, image_size, mean, std, labels, white)
    for path in export(loaded, out, format, self_contained=self_contained):
        print(path)
