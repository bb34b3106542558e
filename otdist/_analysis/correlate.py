"""How well distances predict measured scores."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from otdist._analysis.exports import create_figure
from otdist._analysis.pairwise import Pairwise
from otdist._data.validation import as_real_tensor, check_between, check_finite, format_names
from otdist._embedding.sources.columns import ColumnSelection
from otdist._metrics.registry import METRICS

# Two points always lie on a line, so their correlation carries no information.
_MIN_POINTS = 3
# Keeps a product such as 0.9 * 10 from rounding up to the next order statistic.
_QUANTILE_TOLERANCE = 1e-9
# A point whose leverage is this close to 1 determines the slope alone, and cannot be left out.
_LEVERAGE_TOLERANCE = 1e-12
# Matplotlib's default color cycle has this many colors.
_MAX_COLORED_TARGETS = 10


class Coefficients(NamedTuple):
    pearson: float
    spearman: float


class Prediction(NamedTuple):
    score: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Correlation:
    """A measured association. It guarantees nothing about a new pair of datasets.

    Attributes:
        per_target: The coefficients for each target with three or more points that vary.
        mean_pearson: The mean over those targets, or ``None`` if there are none.
        slope: With ``intercept``, the least-squares line of score on distance.
    """

    pearson: float
    spearman: float
    per_target: dict[Any, Coefficients]
    mean_pearson: float | None
    mean_spearman: float | None
    slope: float
    intercept: float
    distances: np.ndarray = field(repr=False)
    scores: np.ndarray = field(repr=False)
    targets: list[Any] | None = field(repr=False)

    def predict(self, distance: float, level: float = 0.9) -> Prediction:
        """Return the line's score, with the jackknife+ interval of the leave-one-out fits.

        The interval is infinite if there are too few points for ``level``: 0.9 requires 9.
        """
        check_between(level, "level", 0, 1)
        x, y, n = self.distances, self.scores, len(self.scores)
        centered = x - x.mean()
        sum_of_squares = np.square(centered).sum()
        leverage_complement = 1 - 1 / n - centered**2 / sum_of_squares
        score = self.intercept + self.slope * distance
        order = math.ceil(level * (n + 1) - _QUANTILE_TOLERANCE)
        if order > n or leverage_complement.min() < _LEVERAGE_TOLERANCE:
            return Prediction(score, -math.inf, math.inf)
        # The residual at each point, and the prediction, of the line fitted without that point.
        residuals = (y - self.intercept - self.slope * x) / leverage_complement
        scores = score - residuals * (1 / n + centered * (distance - x.mean()) / sum_of_squares)
        low = np.sort(scores - np.abs(residuals))[n - order]
        high = np.sort(scores + np.abs(residuals))[order - 1]
        return Prediction(score, float(low), float(high))

    def to_dict(self, predict: Sequence[float] = ()) -> dict[str, Any]:
        """Return what ``otdist correlate --json`` prints, given the distances of ``--predict``."""
        keys = "pearson", "spearman", "mean_pearson", "mean_spearman", "slope", "intercept"
        predictions = []
        for distance in predict:
            fields = self.predict(distance)._asdict()
            finite = {key: value if math.isfinite(value) else None for key, value in fields.items()}
            predictions.append({"distance": distance, **finite})
        return {
            **{key: getattr(self, key) for key in keys},
            "per_target": {str(name): each._asdict() for name, each in self.per_target.items()},
            "predictions": predictions,
        }

    def plot(
        self, path: str | os.PathLike[str], labels: tuple[str, str] = ("distance", "score")
    ) -> None:
        """Save a scatter plot with the line and its 90% interval, as PNG, SVG or PDF."""
        with create_figure(path, 6.5, 4) as figure:
            self.draw(figure.subplots(), labels)

    def draw(self, axes: Any, labels: tuple[str, str], *, legend: bool = True) -> None:
        """Draw the same plot on Matplotlib axes."""
        grid = np.linspace(self.distances.min(), self.distances.max())
        line, low, high = np.array([self.predict(x) for x in grid]).T
        axes.plot(grid, line, color="0.3", linewidth=1)
        if np.isfinite(low).all():
            axes.fill_between(grid, low, high, color="0.92", zorder=0)
        groups = _group_by_target(self.targets or [])
        if 1 < len(groups) <= _MAX_COLORED_TARGETS:
            handles = [axes.scatter(self.distances[i], self.scores[i], 14) for i in groups.values()]
            if legend:
                placement = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
                axes.legend(handles, list(map(str, groups)), title="target", **placement)
        else:
            axes.scatter(self.distances, self.scores, 14)
        title = f"Pearson {self.pearson:.2f}, Spearman {self.spearman:.2f}"
        axes.set(xlabel=labels[0], ylabel=labels[1], title=title)


def correlate(distances: Any, scores: Any, *, targets: Any = None) -> Correlation:
    """Compute Pearson and Spearman coefficients, overall and per target, and fit a line.

    Args:
        distances: A sequence; a sources by targets matrix; a :class:`Pairwise`, without the
            diagonal if it is square; the result of :func:`otdist.rank`; or a mapping, whose keys
            may be ``(source, target)``.
        scores: The same shape, or a mapping with the keys to use.
        targets: The target of each point, if the distances are a sequence.
    """
    if isinstance(distances, Pairwise):
        distances, scores = _convert_to_mappings(distances, scores)
    elif isinstance(distances, list) and distances and hasattr(distances[0], "value"):
        if isinstance(scores, Mapping):
            distances = {row.name: row.value for row in distances if hasattr(row, "name")}
        else:
            distances = [float(row.value) for row in distances]
    if isinstance(distances, Mapping) != isinstance(scores, Mapping):
        raise ValueError("distances and scores must both be mappings, or neither")
    if isinstance(scores, Mapping):
        if missing := [key for key in scores if key not in distances]:
            raise ValueError(f"scores has {missing[0]!r}, for which there is no distance")
        if targets is None and all(isinstance(key, tuple) and len(key) == 2 for key in scores):
            targets = [target for _, target in scores]
        distances, scores = [float(distances[key]) for key in scores], list(scores.values())

    x, y = _as_float_array(distances, "distances"), _as_float_array(scores, "scores")
    if x.shape != y.shape:
        raise ValueError(f"distances has shape {x.shape} but scores has {y.shape}")
    if x.ndim == 2 and targets is None:
        targets = list(range(x.shape[1])) * len(x)
    if targets is not None:
        targets = targets.tolist() if hasattr(targets, "tolist") else list(targets)
        if len(targets) != x.size:
            raise ValueError(f"targets has {len(targets)} entries but distances has {x.size}")
    return _fit_correlation(x.ravel(), y.ravel(), targets)


def correlate_table(
    path: Path, distance: str | None, score: str | None, target: str | None
) -> tuple[Correlation, tuple[str, str]]:
    """Correlate two columns of a table. A column that is not given is inferred from its name.

    Returns:
        The correlation, and the names of the distance and score columns.
    """
    from otdist._embedding.sources.tables.formats import read_table_file
    from otdist._embedding.sources.tables.selection import open_table

    table = read_table_file(path, ColumnSelection())
    columns = [name for name in table.names if name]

    def infer_column(role: str, *synonyms: str, required: bool = True) -> Any:
        matches = [name for name in columns if name.strip().lower() in (role, *synonyms)]
        if len(matches) > 1 or (required and not matches):
            raise ValueError(
                f"{path}: choose the {role} column with --{role}, from {format_names(columns)}"
            )
        return matches[0] if matches else None

    names = (
        distance or infer_column("distance", "fid", *(metric.name for metric in METRICS)),
        score or infer_column("score", "accuracy", "error", "loss", "f1", "auc"),
    )
    target = target or infer_column("target", "test", required=False)
    source = open_table(table, ColumnSelection(names, target or False), None)
    for column in source.data_columns:
        if column.type != "number" or np.isnan(column.values).any():
            raise ValueError(f"{path}: the column {column.name!r} must have a number in every row")
    distances, scores = (column.values for column in source.data_columns)
    return correlate(distances, scores, targets=source.labels), names


def _fit_correlation(x: np.ndarray, y: np.ndarray, targets: list[Any] | None) -> Correlation:
    if (overall := _compute_coefficients(x, y)) is None:
        raise ValueError("distances and scores must each have three or more values that vary")
    per_target = {
        target: coefficients
        for target, indices in _group_by_target(targets or []).items()
        if (coefficients := _compute_coefficients(x[indices], y[indices]))
    }
    mean_pearson = mean_spearman = None
    if per_target:
        mean_pearson, mean_spearman = map(statistics.fmean, zip(*per_target.values(), strict=True))
    slope = overall.pearson * float(y.std() / x.std())
    intercept = float(y.mean() - slope * x.mean())
    return Correlation(
        *overall, per_target, mean_pearson, mean_spearman, slope, intercept, x, y, targets
    )


def _group_by_target(targets: list[Any]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for index, target in enumerate(targets):
        groups.setdefault(target, []).append(index)
    return groups


def _convert_to_mappings(matrix: Pairwise, scores: Any) -> tuple[dict[Any, float], Any]:
    """Return the distances and the scores, keyed by ``(source, target)``."""
    cells = {
        (source, target): (i, j)
        for i, source in enumerate(matrix.sources)
        for j, target in enumerate(matrix.targets)
    }
    if not isinstance(scores, Mapping):
        table = as_real_tensor(scores, "scores")
        if table.shape != matrix.values.shape:
            raise ValueError(
                f"distances has shape {tuple(matrix.values.shape)} "
                f"but scores has {tuple(table.shape)}"
            )
        is_square = matrix.sources == matrix.targets
        scores = {
            key: float(table[i, j]) for key, (i, j) in cells.items() if i != j or not is_square
        }
    return {key: float(matrix.values[cell]) for key, cell in cells.items()}, scores


def _as_float_array(values: Any, name: str) -> np.ndarray:
    tensor = as_real_tensor(values, name).detach().double()
    if tensor.ndim not in (1, 2) or not tensor.numel():
        raise ValueError(
            f"{name} must be a sequence or a matrix, not of shape {tuple(tensor.shape)}"
        )
    check_finite(tensor, name)
    return tensor.cpu().numpy().copy()


def _compute_coefficients(x: np.ndarray, y: np.ndarray) -> Coefficients | None:
    from scipy.stats import rankdata

    if len(x) < _MIN_POINTS or not np.ptp(x) or not np.ptp(y):
        return None
    pearson, spearman = np.corrcoef(x, y), np.corrcoef(rankdata(x), rankdata(y))
    return Coefficients(float(pearson[0, 1]), float(spearman[0, 1]))
