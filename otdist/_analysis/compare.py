"""Several metrics between two datasets, from one encoding of each."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import Unpack

from otdist._analysis.datasets import (
    AnalysisOptions,
    Datasets,
    DatasetSummary,
    open_datasets,
)
from otdist._analysis.permutation_test import (
    BIAS_NOTE,
    compute_floor,
    has_sampling_bias,
    is_floor_affordable,
)
from otdist._data.validation import check_count
from otdist._embedding.options import EmbeddingKeywords, EmbeddingOptions
from otdist._gaussian.gaussian import Gaussian
from otdist._metrics.frechet import open_fid_pipelines
from otdist._metrics.inputs import PreparedInput
from otdist._metrics.registry import BoundMetric, as_float, get_metric
from otdist._metrics.result import Result

_FLOOR_NOTE = "floor: the distance to expect from sampling alone, at these sizes."


@dataclass(frozen=True)
class MetricResult:
    """One metric of a comparison. ``float(result)`` is its value.

    Attributes:
        lower: With ``upper``, bounds on the exact value, or ``None`` if the metric has none.
        converged: Whether the bounds are within the solver's ``rtol``, or ``None`` without bounds.
        floor: The value to expect from sampling alone, or ``None`` if it was not computed.
        seconds: The time that the value took, without the encoding and the floor.
        options: The metric's options as JSON values, with the backend that ran.
    """

    value: float
    lower: float | None = None
    upper: float | None = None
    converged: bool | None = None
    floor: float | None = None
    seconds: float = field(default=0.0, repr=False, compare=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    def __float__(self) -> float:
        return self.value

    def to_dict(self) -> dict[str, Any]:
        result = {"value": self.value, **self.options}
        # A metric with a solver always has these keys, even if that solver gives no bounds.
        if "solver" in self.options or self.converged is not None:
            result |= {"lower": self.lower, "upper": self.upper, "converged": self.converged}
        result["seconds"] = self.seconds
        return result if self.floor is None else result | {"floor": self.floor}


@dataclass(frozen=True, eq=False)
class Comparison(Mapping[str, MetricResult]):
    """A mapping from each metric's name to its result.

    Attributes:
        a: With ``b``, how each input was read.
        notes: Caveats on the values, as sentences.
        samples: The numbers of rows used from ``a`` and ``b``, if ``samples`` was given.
        seed: The seed that drew those rows.
    """

    results: dict[str, MetricResult]
    a: DatasetSummary = field(repr=False)
    b: DatasetSummary = field(repr=False)
    notes: list[str] = field(repr=False)
    samples: list[int | None] | None = field(default=None, repr=False)
    seed: int | None = field(default=None, repr=False)

    def __getitem__(self, metric: str) -> MetricResult:
        return self.results[metric]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``otdist compare --json`` prints."""
        results = {name: result.to_dict() for name, result in self.items()}
        sampling = {"samples": list(self.samples), "seed": self.seed} if self.samples else {}
        inputs = {"a": asdict(self.a), "b": asdict(self.b)}
        return {**inputs, **results, "notes": list(self.notes), **sampling}


def compare_datasets(
    a: Any,
    b: Any,
    metrics: str | Sequence[str] | None = None,
    encoder: Any = None,
    *,
    samples: int | None = None,
    floor: bool = True,
    **options: Unpack[AnalysisOptions],
) -> Comparison:
    """Encode two datasets once, and compute each metric between them.

    Args:
        a: Anything that :func:`otdist.embed` reads.
        b: The same.
        metrics: One name or several. By default ``"frechet"``, and ``"otdd"`` if both datasets
            have labels.
        encoder: As for :func:`otdist.embed`.
        samples: Use at most this many rows of each dataset, stratified by class.
        floor: Whether to compute the value to expect from sampling alone, if the datasets are
            small or unequal in size.
        options: Those of :func:`otdist.embed`, and those of the metrics. Each metric receives the
            ones that it has, and one that applies to no chosen metric is an error.

    Keyword Args:
        feature_scaling: ``"standard"`` gives each feature a variance of 1 over the rows of both
            datasets, and ``"none"`` keeps the units. ``"auto"``, the default, standardizes tables
            of separate measurements, and never arrays, vectors or the output of an encoder.
    """
    names = [metrics] if isinstance(metrics, str) else metrics
    if names is not None and not (isinstance(names, Sequence) and names):
        raise ValueError(f"metrics must be a name or a non-empty list of names, not {metrics!r}")
    if samples is not None:
        check_count(samples, "samples", 1)
    datasets = open_datasets(
        [("a", a), ("b", b)],
        encoder,
        options,
        names or ["frechet", "otdd"],
        unlabeled_metrics=None if names else ["frechet"],
    )
    return _compare(datasets, samples, floor)


def compare_fid(a: Any, b: Any, **options: Unpack[EmbeddingKeywords]) -> Comparison:
    """Return the value of :func:`otdist.fid`, under the name ``"fid"``."""
    pipelines = open_fid_pipelines(a, b, EmbeddingOptions(**options))
    metric = BoundMetric(replace(get_metric("frechet"), name="fid"), options)
    return _compare(Datasets(pipelines, [metric]), samples=None, floor=False)


def _compare(datasets: Datasets, samples: int | None, floor: bool) -> Comparison:
    lengths = [pipeline.length for pipeline in datasets.pipelines]
    sizes = [length and min(length, samples or length) for length in lengths]
    is_biased = floor and has_sampling_bias(sizes)
    has_rows = not any(isinstance(each.precomputed, Gaussian) for each in datasets.pipelines)
    has_floor = is_biased and has_rows and is_floor_affordable(*sizes)

    a, b = datasets.read(samples, needs_rows=has_floor)
    summaries, notes = datasets.summarize([a, b])
    if is_biased:
        notes.append(_FLOOR_NOTE if has_floor else BIAS_NOTE)
    results = {}
    for metric in datasets.metrics:
        result = _run_metric(metric, a, b)
        if has_floor:
            rows = a.get_embeddings("a"), b.get_embeddings("b")
            compute = partial(compute_floor, *rows, metric, datasets.seed)
            result = replace(result, floor=datasets.ranks.run_on_first(compute))
        if metric.entry.note is not None:
            notes.append(f"{metric.name}: {metric.entry.note.format(**metric.settings)}")
        results[metric.name] = result

    comparison = Comparison(results, summaries[0], summaries[1], notes)
    if samples is None:
        return comparison
    return replace(
        comparison, samples=[a.data.count_rows(), b.data.count_rows()], seed=datasets.seed
    )


def _run_metric(metric: BoundMetric, a: PreparedInput, b: PreparedInput) -> MetricResult:
    start = time.perf_counter()
    result = metric.compute(a, b, collective=True)
    value = as_float(result)
    seconds = time.perf_counter() - start
    options = {name: _as_json_value(option) for name, option in metric.settings.items()}
    if not isinstance(result, Result):
        return MetricResult(value, seconds=seconds, options=options)
    options["backend"] = result.backend
    return MetricResult(
        value, result.lower, result.upper, result.converged, seconds=seconds, options=options
    )


def _as_json_value(option: Any) -> Any:
    option = option.item() if isinstance(option, np.generic) else option
    return option if isinstance(option, str | int | float | None) else repr(option)
