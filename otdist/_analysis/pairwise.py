"""Matrices of distances between many datasets."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from otdist._analysis.datasets import (
    AnalysisOptions,
    DatasetSummary,
    check_mapping,
    open_datasets,
)
from otdist._analysis.exports import create_figure, write_csv, write_text
from otdist._analysis.permutation_test import (
    BIAS_NOTE,
    draw_disjoint_samples,
    has_sampling_bias,
    is_floor_affordable,
)
from otdist._data.embeddings import Embeddings
from otdist._gaussian.gaussian import Gaussian
from otdist._metrics.inputs import PreparedInput
from otdist._metrics.registry import BoundMetric, as_float
from otdist._runtime import progress
from otdist._runtime.distributed import Ranks
from otdist._runtime.files import compute_digest

_FLOOR_NOTE = "floor: the distance between two halves of the set, from sampling alone."
# In a heat map with more datasets than this, the numbers would overlap.
_MAX_ANNOTATED_DATASETS = 30
# A larger figure takes hundreds of megabytes to render.
_MAX_FIGURE_INCHES = 30

# These are part of the checkpoint format: changing them makes saved checkpoints unreachable.
_CHECKPOINT_VERSION = 1
_CHECKPOINT_KEY_PREFIX = "0.1.0.dev0"
_TRANSPORT_DEFAULTS = {"p": "2", "backend": "'auto'", "solver": "Certified(rtol=0.001)"}
_LABEL_DEFAULTS = {"label_distance": "'gaussian'", "label_weight": "1.0", "pseudo_labels": "None"}
_CHECKPOINT_KEY_DEFAULTS = {
    "otdd": _TRANSPORT_DEFAULTS | _LABEL_DEFAULTS,
    "wasserstein": _TRANSPORT_DEFAULTS,
    "mmd": {"kernel": "'gaussian'"},
    "kl": {"shrinkage": "0.01"},
}


@dataclass(frozen=True, eq=False)
class Pairwise:
    """The distance from each source (a row) to each target (a column).

    Attributes:
        values: A float64 matrix on the CPU.
        source_rows: The number of rows used from each source, or ``None`` if it is not known.
        samples: The maximum number of rows per dataset, if they were subsampled.
        datasets: How each source, and then each separate target, was read.
        floors: The distance between two halves of each of ``datasets``, if they were computed.
        notes: Caveats on the values, as sentences.
    """

    values: Tensor
    sources: tuple[Any, ...]
    targets: tuple[Any, ...]
    metric: str
    source_rows: tuple[int | None, ...]
    target_rows: tuple[int | None, ...]
    samples: int | None
    seed: int = field(default=0, repr=False)
    datasets: list[DatasetSummary] = field(default_factory=list, repr=False)
    floors: list[float | None] | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``otdist pairwise --json`` prints."""
        summaries = [asdict(summary) for summary in self.datasets]
        for index, floor in enumerate(self.floors or ()):
            summaries[index]["floor"] = floor
        return {
            "metric": self.metric,
            "sources": list(self.sources),
            "targets": list(self.targets),
            "values": self.values.tolist(),
            "sets": summaries,
            "samples": self.samples,
            "seed": self.seed,
            "notes": list(self.notes),
        }

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        rows = ([name, *row] for name, row in zip(self.sources, self.values.tolist(), strict=True))
        write_csv(path, [[self.metric, *self.targets], *rows])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a heat map as PNG, SVG or PDF."""
        n, m = self.values.shape
        width, height = (min(size, _MAX_FIGURE_INCHES) for size in (3 + 0.6 * m, 2 + 0.45 * n))
        with create_figure(path, width, height) as figure:
            axes = figure.subplots()
            image = axes.imshow(self.values.numpy(), cmap="Blues", aspect="auto")
            axes.set_xticks(range(m), map(str, self.targets), rotation=45, ha="right")
            axes.set_yticks(range(n), map(str, self.sources))
            figure.colorbar(image, label=self.metric)
            is_annotated = max(n, m) <= _MAX_ANNOTATED_DATASETS
            for i, row in enumerate(self.values.tolist() if is_annotated else ()):
                for j, value in enumerate(row):
                    color = "white" if image.norm(value) > 0.6 else "black"
                    axes.text(j, i, f"{value:.3g}", ha="center", va="center", color=color)


def pairwise(
    sources: Mapping[Any, Any],
    targets: Mapping[Any, Any] | None = None,
    *,
    metric: str | None = "otdd",
    encoder: Any = None,
    samples: int | None = None,
    floor: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Pairwise:
    """Compute the distance between every two sources, or from every source to every target.

    Each dataset is encoded and factored once. In a square matrix the diagonal is 0, and a
    symmetric metric is computed for one triangle.

    Args:
        sources: A mapping from names to anything that :func:`otdist.embed` reads.
        metric: A metric's name. ``None`` is ``"otdd"`` if every dataset has labels, and otherwise
            ``"frechet"``.
        samples: Use at most this many rows of each dataset, stratified by class.
        floor: Whether to compute the distance between two halves of each dataset, if the datasets
            are small or unequal in size.
        checkpoint: A directory for finished pairs, which a later call with the same data reuses.
        options: Those of :func:`otdist.embed` and of the metric. With ``group``, the encoding and
            the pairs are sharded over its ranks.
    """
    check_mapping(sources, "sources")
    if targets is not None:
        check_mapping(targets, "targets")
    named_sources = [*sources.items(), *(targets or {}).items()]
    datasets = open_datasets(named_sources, encoder, options, [metric] if metric else None)
    inputs = datasets.read(samples)
    (bound_metric,) = datasets.metrics
    summaries, notes = datasets.summarize(inputs)
    sizes = tuple(prepared.data.count_rows() for prepared in inputs)

    rows, columns = range(len(sources)), range(len(sources) if targets else 0, len(inputs))
    values = _compute_matrix(inputs, rows, columns, bound_metric, checkpoint, datasets.ranks)
    floors = None
    if floor and has_sampling_bias(sizes):
        floors = datasets.ranks.run_on_first(
            lambda: [_compute_half_floor(each.data, bound_metric, datasets.seed) for each in inputs]
        )
        notes += [_FLOOR_NOTE, BIAS_NOTE]
    return Pairwise(
        values,
        tuple(sources),
        tuple(targets or sources),
        bound_metric.name,
        sizes[: rows.stop],
        sizes[columns.start :],
        samples,
        datasets.seed,
        summaries,
        floors,
        notes,
    )


def _compute_matrix(
    inputs: list[PreparedInput],
    rows: range,
    columns: range,
    metric: BoundMetric,
    checkpoint: str | os.PathLike[str] | None,
    ranks: Ranks,
) -> Tensor:
    """Return the distances from the ``inputs`` indexed by ``rows`` to those by ``columns``."""
    is_mirrored = rows == columns and metric.entry.is_symmetric
    pairs = [(i, j) for i in rows for j in columns if i < j or (i > j and not is_mirrored)]
    store = _CheckpointStore(Path(checkpoint), inputs, metric) if checkpoint else None

    def compute_shard() -> dict[tuple[int, int], float]:
        shard, values = pairs[ranks.rank :: ranks.size], {}
        counter = progress.ProgressCounter(f"{len(pairs):,} pairs of datasets", len(shard))
        for i, j in shard:
            with progress.use_listener(None):
                if store is None:
                    values[i, j] = metric.compute_value(inputs[i], inputs[j])
                else:
                    values[i, j] = store.get_or_compute(i, j)
            counter.add()
        return values

    matrix = torch.zeros(len(rows), len(columns), dtype=torch.float64, device="cpu")
    for values in ranks.gather(compute_shard):
        for (i, j), value in values.items():
            matrix[i, j - columns.start] = value
    return matrix + matrix.T if is_mirrored else matrix


def _compute_half_floor(
    data: Embeddings | Gaussian, metric: BoundMetric, seed: int
) -> float | None:
    size = (data.count_rows() or 0) // 2
    if isinstance(data, Gaussian) or size < 2 or not is_floor_affordable(size, size):
        return None
    return metric.compute_value(*draw_disjoint_samples(data, (size, size), seed))


class _CheckpointStore:
    """One file per pair, named by a digest of the metric, its options and both datasets."""

    def __init__(self, directory: Path, inputs: list[PreparedInput], metric: BoundMetric) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._inputs, self._metric = directory, inputs, metric
        self._digests = [_compute_content_digest(prepared.data) for prepared in inputs]
        given = {name: repr(value) for name, value in metric.options.items() if name != "device"}
        self._key_options = [given]
        if metric.name in _CHECKPOINT_KEY_DEFAULTS:
            # These metrics have a second key, which is the one written: the options with defaults
            # filled in, and without the seed, which affects only the rows and labels digested.
            unseeded = {name: value for name, value in given.items() if name != "seed"}
            self._key_options.insert(0, _CHECKPOINT_KEY_DEFAULTS[metric.name] | unseeded)

    def get_or_compute(self, i: int, j: int) -> float:
        paths = [self._get_path(options, i, j) for options in self._key_options]
        for path in paths:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                if (saved := json.loads(path.read_text()))["version"] == _CHECKPOINT_VERSION:
                    return float(saved["value"])
        result = self._metric.compute(self._inputs[i], self._inputs[j])
        value = as_float(result)
        if getattr(result, "converged", None) is not False:
            write_text(paths[0], json.dumps({"version": _CHECKPOINT_VERSION, "value": value}))
        return value

    def _get_path(self, options: dict[str, str], i: int, j: int) -> Path:
        digests = self._digests[i], self._digests[j]
        key = compute_digest(_CHECKPOINT_KEY_PREFIX, self._metric.name, options, *digests)
        return self._directory / f"{key}.json"


def _compute_content_digest(data: Embeddings | Gaussian) -> str:
    if isinstance(data, Embeddings):
        return compute_digest(data.features, data.class_index, data.weights)
    return compute_digest(data.mean, data.covariance)
