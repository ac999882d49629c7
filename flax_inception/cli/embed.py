"""`flax-inception embed`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import bulk


def embed(
    model: bulk.ModelName,
    images: bulk.ImagePaths,
    out: Annotated[Path, Option(metavar="FILE", help="The .npz or .csv file to write.")],
    precision: bulk.Precision = "float32",
    calibration: bulk.Calibration = None,
    image_size: bulk.ImageSize = None,
    mean: bulk.Mean = None,
    std: bulk.Std = None,
    labels: bulk.Labels = None,
    white: bulk.White = None,
) -> None:
    """Write each image's embedding to a file.

    That is the features which the model's last layer reads.

    \b
    Example:
      flax-inception embed inception_v3.tv_in1k holiday/ --out features.npz
    """
    bulk.check_output(out, ".npz", ".csv")

    from ..compiler import platforms

    platforms.setup()

    from ..inference.inputs import as_source
    from ..reports.features import write_features

    source = as_source(images)
    loaded = bulk.open_model(model, image_size, mean, std, labels, white)
    with bulk.watching("Embedding") as watch:
        rows = (
            (source.name(index), features)
            for outputs in loaded.stream("embedding", source, precision, calibration, watch=watch)
            for index, features in zip(outputs.indices, outputs.values[:, 0], strict=True)
        )
        print(f"Wrote the features of {write_features(out, rows):,} images to {out}.")
