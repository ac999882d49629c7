"""The result of `compare`: each array's error against PyTorch's, and the verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass(frozen=True)
class LayerError:
    """The largest difference in one array, and that over PyTorch's largest magnitude.

    Both are infinite where the arrays cannot be compared, and `problem` says why.
    """

    name: str
    shape: tuple[int, ...]
    absolute: float
    relative: float
    problem: str | None = None


Rows = tuple[LayerError, ...]


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. It prints as a table, and is true if everything agrees.

    Each row has a `name`, a `shape`, and the `absolute` and `relative` errors.

    Attributes:
        layers: a row for each layer that both frameworks name, in the order of the computation.
        precision, tolerance: those of `layers`.
        preprocessing_stated: whether the model knows its image size and normalisation.
        training: with `train=True`, rows for the layers' outputs in training mode.
        statistics: for the running statistics after that pass.
        gradients: for the parameters' gradients, from the last layer to the first.
        training_tolerance: that of those three.

    Example:
        comparison = fi.compare(fi.from_torch(module), module)
        assert comparison.agrees, comparison.first_divergence
    """

    layers: Rows
    precision: str
    tolerance: float
    preprocessing_stated: bool = True
    training: Rows = ()
    statistics: Rows = ()
    gradients: Rows = ()
    training_tolerance: float = 0.0

    @property
    def first_divergence(self) -> LayerError | None:
        """The first row past its tolerance, or None."""
        return next((row for _, row, _ in self._divergences()), None)

    @property
    def agrees(self) -> bool:
        """Whether every row is within its tolerance."""
        return self.first_divergence is None

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        lines = [line for table in self._tables() for line in (*_table(*table), "")]
        lines.append(f"Both frameworks were asked for full {self.precision} precision.")
        if self.training:
            lines.append("Both trained in float64 and without dropout, on the first batch.")
        lines.append(
            "Both got the same input, so this checks the network and not its preprocessing"
            + ("." if self.preprocessing_stated else ", which these weights do not state.")
        )
        for kind, row, tolerance in self._divergences():
            cause = row.problem or f"its relative error is {row.relative:.1e}"
            verdict = f"The first {kind} that diverges is {row.name}: {cause}"
            return "\n".join([*lines, f"{verdict} (tolerance {tolerance:.0e})."])
        for kind, rows, tolerance in self._tables():
            worst = max(row.relative for row in rows)
            lines.append(
                f"All {len(rows)} {kind}s agree. "
                f"The largest relative error is {worst:.1e} (tolerance {tolerance:.0e})."
            )
        return "\n".join(lines)

    def _tables(self) -> Iterator[tuple[str, Rows, float]]:
        yield "layer", self.layers, self.tolerance
        kinds = {
            "training output": self.training,
            "running statistic": self.statistics,
            "gradient": self.gradients,
        }
        yield from ((kind, rows, self.training_tolerance) for kind, rows in kinds.items() if rows)

    def _divergences(self) -> Iterator[tuple[str, LayerError, float]]:
        for kind, rows, tolerance in self._tables():
            yield from ((kind, row, tolerance) for row in rows if row.relative > tolerance)


def _table(kind: str, rows: Rows, tolerance: float) -> Iterator[str]:
    width = max(len(kind), *(len(row.name) for row in rows))
    yield f"{kind:{width}}  {'output' if kind == 'layer' else 'shape':>12}  absolute  relative"
    for row in rows:
        shape = "x".join(map(str, row.shape))
        remark = (row.problem or "differs") if row.relative > tolerance else ""
        errors = f"{row.absolute:8.1e}  {row.relative:8.1e}"
        yield f"{row.name:{width}}  {shape:>12}  {errors}  {remark}".rstrip()


def measure(
    name: str,
    ours: np.ndarray,
    theirs: np.ndarray | None,
    failure: str | None,
    *,
    batched: bool = True,
    min_scale: float = 0.0,
) -> LayerError:
    shape = ours.shape[batched:]
    incomparable = partial(LayerError, name, shape, np.inf, np.inf)
    if theirs is None:
        return incomparable(f"PyTorch gave no output ({failure or 'not a tensor'})")
    if ours.squeeze().shape != theirs.squeeze().shape:  # PyTorch keeps a pooled 1x1 grid
        return incomparable(f"PyTorch's output is {'x'.join(map(str, theirs.shape[batched:]))}")
    absolute = float(np.abs(ours - theirs.reshape(ours.shape)).max())
    if not np.isfinite(absolute):
        return incomparable("an output is NaN or infinite")
    scale = max(float(np.abs(theirs).max()), min_scale) or float(np.abs(ours).max()) or 1
    return LayerError(name, shape, absolute, absolute / scale)


def worse(old: LayerError, new: LayerError) -> LayerError:
    absolute, relative = max(old.absolute, new.absolute), max(old.relative, new.relative)
    return LayerError(old.name, old.shape, absolute, relative, old.problem or new.problem)
