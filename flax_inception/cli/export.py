"""`flax-inception export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..errors import UserError
from .bulk import ModelName


def export(
    model: ModelName,
    format: Annotated[
        Literal["safetensors", "stablehlo", "onnx"],
        Option(help="PyTorch's state dict, a serialised jax.export, or an ONNX graph."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")],
) -> None:
    """Write a model as a file that other software runs."""
    source, target = Path(model).expanduser(), out.expanduser()
    if source.is_file() and target.is_file() and target.samefile(source):
        raise UserError(f"{out} is the model itself. Give --out another name.")

    from .. import runtime

    runtime.setup()

    from ..inference.export import export
    from ..inference.load import load

    for path in export(load(model), out, format):
        print(path)
