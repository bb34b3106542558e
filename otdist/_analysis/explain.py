"""The decomposition of the distance between two datasets, by term, by class and by row."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from otdist._analysis.datasets import AnalysisOptions, DatasetSummary, open_datasets
from otdist._analysis.exports import write_text
from otdist._analysis.html_report import render_report
from otdist._analysis.permutation_test import PermutationResult, run_permutation_test
from otdist._data.embeddings import Embeddings
from otdist._data.validation import ClassNames, check_count
from otdist._embedding.pipeline import Pipeline
from otdist._metrics.inputs import PreparedInput, prepare_inputs
from otdist._metrics.label_distances import label_distances
from otdist._metrics.result import Result
from otdist._runtime.context import ExecutionContext
from otdist._transport.exact import Certified

# A class counts as mapped to another if it sends it a majority of its mass.
_MAJORITY_FRACTION = 0.5


@dataclass(frozen=True)
class Outlier:
    """A row, with the mean ``|x - x'|^p`` to the rows that the plan moves it to."""

    id: Any
    label: Any
    cost: float


@dataclass(frozen=True, eq=False)
class Explanation:
    """Two distances and their terms. The attributes about classes are ``None`` without labels.

    Attributes:
        mean_share: The fraction of ``frechet`` due to the means. The rest is the covariances'.
        metric: ``"otdd"`` or ``"wasserstein"``, whose distance is ``value``.
        feature_share: The fraction of ``value`` due to the features. The rest is the labels'.
        floor: The ``value`` to expect from sampling alone.
        p_value: Of the hypothesis that both datasets come from one distribution.
        test_rows: The numbers of rows that this test used from each dataset.
        flows: The mass that the plan moves from each class of ``a`` to each class of ``b``.
        crossed: ``(class of a, class of b, fraction)`` for each class whose name occurs in ``b``
            but which sends most of its mass to another class. It indicates a wrong label mapping.
        a: With ``b``, how each input was read.
        notes: Caveats on the values, as sentences.
    """

    names: tuple[str, str]
    rows: tuple[int, int]
    encoder: str | None
    frechet: float
    mean_share: float
    covariance_share: float
    frechet_chance: PermutationResult
    metric: str
    value: float
    feature_share: float
    label_share: float
    floor: float
    p_value: float | None
    test_rows: tuple[int, int]
    classes_a: ClassNames | None = field(repr=False)
    classes_b: ClassNames | None = field(repr=False)
    proportions_a: Tensor | None = field(repr=False)
    proportions_b: Tensor | None = field(repr=False)
    label_table: Tensor | None = field(repr=False)
    flows: Tensor | None = field(repr=False)
    crossed: tuple[tuple[Any, Any, float], ...]
    outliers_a: tuple[Outlier, ...] = field(repr=False)
    outliers_b: tuple[Outlier, ...] = field(repr=False)
    a: DatasetSummary = field(repr=False)
    b: DatasetSummary = field(repr=False)
    notes: list[str] = field(repr=False)
    _previews: tuple[list[Any], list[Any]] = field(repr=False, default=([], []))

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``otdist explain --json`` prints."""
        return {
            name: value.tolist() if isinstance(value, Tensor) else value
            for name, value in asdict(self).items()
            if not name.startswith("_")
        }

    def get_destinations(self) -> list[tuple[Any, Any, float]]:
        """Return ``(class of a, class of b, fraction)`` for each class's largest flow."""
        return _find_destinations(self.flows, self.classes_a, self.classes_b)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Save one page that needs no other file, no script and no network."""
        write_text(path, render_report(self, self._previews))


def explain(
    a: Any,
    b: Any,
    *,
    encoder: Any = None,
    outliers: int = 12,
    permutations: int = 99,
    samples: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> Explanation:
    """Split the Fréchet distance and OTDD into their terms, and run a permutation test on each.

    If a dataset has no labels, the Wasserstein cost replaces OTDD.

    Args:
        a: Anything that :func:`otdist.embed` reads.
        b: The same.
        outliers: How many of the highest-cost rows to list for each dataset.
        permutations: For the p-values, whose minimum is ``1 / (permutations + 1)``.
        samples: Use at most this many rows of each dataset, stratified by class.
        options: Those of :func:`otdist.embed` and of :func:`otdist.otdd`.
    """
    check_count(outliers, "outliers", 0)
    check_count(permutations, "permutations", 0)
    if not isinstance(solver := options.get("solver", Certified()), Certified):
        raise ValueError(f"explain requires an exact plan: solver must be Certified, not {solver}")
    datasets = open_datasets(
        [("a", a), ("b", b)],
        encoder,
        options,
        ["frechet", "otdd"],
        unlabeled_metrics=["frechet", "wasserstein"],
    )
    inputs = datasets.read(samples)
    frechet, transport = datasets.metrics
    summaries, notes = datasets.summarize(inputs)
    a, b = inputs[0].get_embeddings("a"), inputs[1].get_embeddings("b")

    frechet_value, result = frechet.compute_value(*inputs), transport.compute(*inputs)
    value, plan = float(result), result.plan.to_sparse().cpu()
    mean_term = _compute_mean_term(a, b, result.value.device)
    mean_share = min(mean_term / frechet_value, 1.0) if frechet_value else 0.0
    table, flows, label_share = None, None, 0.0
    if result.label_table is not None:
        table, flows = result.label_table.cpu(), _sum_class_flows(plan, result, a, b)
        label_term = transport.settings["label_weight"] * float((flows * table).sum())
        label_share = label_term / value if value else 0.0

    costs = plan.values() * _compute_distances(inputs, plan.indices()) ** transport.settings["p"]
    outliers_a = _find_outliers(a, plan.indices()[0], costs, outliers)
    outliers_b = _find_outliers(b, plan.indices()[1], costs, outliers)
    test = run_permutation_test(a, b, transport, permutations, datasets.seed)
    pipeline_a, pipeline_b = datasets.pipelines
    return Explanation(
        names=(pipeline_a.name, pipeline_b.name),
        rows=(a.count_rows(), b.count_rows()),
        encoder=a.provenance.get("encoder") or b.provenance.get("encoder"),
        frechet=frechet_value,
        mean_share=mean_share,
        covariance_share=1 - mean_share if frechet_value else 0.0,
        frechet_chance=run_permutation_test(a, b, frechet, permutations, datasets.seed),
        metric=transport.name,
        value=value,
        feature_share=1 - label_share if value else 0.0,
        label_share=label_share,
        floor=test.floor,
        p_value=test.p_value,
        test_rows=test.test_rows,
        classes_a=result.classes_a,
        classes_b=result.classes_b,
        proportions_a=None if flows is None else flows.sum(1),
        proportions_b=None if flows is None else flows.sum(0),
        label_table=table,
        flows=flows,
        crossed=_find_crossed_classes(flows, result),
        outliers_a=outliers_a,
        outliers_b=outliers_b,
        a=summaries[0],
        b=summaries[1],
        notes=notes,
        _previews=(_read_previews(pipeline_a, outliers_a), _read_previews(pipeline_b, outliers_b)),
    )


def _compute_mean_term(a: Embeddings, b: Embeddings, device: torch.device) -> float:
    """Return the squared distance between the two means."""
    single_class = [
        Embeddings(data.features, torch.zeros(len(data), dtype=torch.int64), data.weights)
        for data in (a, b)
    ]
    return float(label_distances(*single_class, label_distance="means", device=device))


def _compute_distances(inputs: list[PreparedInput], pairs: Tensor) -> Tensor:
    """Return the Euclidean distance between the rows in each column of ``pairs``, ``(2, k)``."""
    a, b, device = prepare_inputs(inputs[0], inputs[1], "cpu")  # Exact in float64, if integers.
    x, y = a.get_embeddings("a").features, b.get_embeddings("b").features
    distances = []
    for chunk in ExecutionContext(device).split_chunks(pairs.shape[1], 16 * x.shape[1]):
        rows, columns = pairs[:, chunk]
        distances.append((x[rows].cpu().double() - y[columns].cpu().double()).norm(dim=1))
    return torch.cat(distances)


def _find_outliers(
    data: Embeddings, rows: Tensor, costs: Tensor, count: int
) -> tuple[Outlier, ...]:
    """Return the rows with the highest cost per unit mass, from each plan entry's row and cost."""
    totals = costs.new_zeros(len(data)).index_add_(0, rows, costs)
    weights = torch.ones_like(totals) if data.weights is None else data.weights.cpu()
    weighted_rows = weights.nonzero()[:, 0]
    unit_costs = (totals / (weights / weights.sum()))[weighted_rows]
    top_costs, order = unit_costs.topk(min(count, len(unit_costs)))
    indices = weighted_rows[order].tolist()
    labels = [None] * len(indices) if data.labels is None else data.labels[indices].tolist()
    return tuple(map(Outlier, [data.ids[index] for index in indices], labels, top_costs.tolist()))


def _sum_class_flows(plan: Tensor, result: Result, a: Embeddings, b: Embeddings) -> Tensor:
    """Return the mass that ``plan`` moves between each pair of the result's classes."""
    cells, shape = [], []
    for data, classes, rows in zip(
        (a, b), (result.classes_a, result.classes_b), plan.indices(), strict=True
    ):
        assert classes is not None and data.classes is not None and data.class_index is not None
        # The result omits the classes of weight zero, whose rows have no entry in the plan.
        positions = {name: index for index, name in enumerate(classes)}
        renumbering = rows.new_tensor([positions.get(name, -1) for name in data.classes])
        cells.append(renumbering[data.class_index.cpu()[rows]])
        shape.append(len(classes))
    return plan.values().new_zeros(shape).index_put_(tuple(cells), plan.values(), accumulate=True)


def _find_destinations(
    flows: Tensor | None, classes_a: ClassNames | None, classes_b: ClassNames | None
) -> list[tuple[Any, Any, float]]:
    if flows is None or classes_a is None or classes_b is None:
        return []
    fractions, indices = (flows / flows.sum(1, keepdim=True)).max(1)
    destinations = [classes_b[index] for index in indices.tolist()]
    return list(zip(classes_a, destinations, fractions.tolist(), strict=True))


def _find_crossed_classes(flows: Tensor | None, result: Result) -> tuple[Any, ...]:
    names_b = set(map(str, result.classes_b or ()))
    return tuple(
        (source, target, fraction)
        for source, target, fraction in _find_destinations(
            flows, result.classes_a, result.classes_b
        )
        if str(source) in names_b and str(source) != str(target) and fraction > _MAJORITY_FRACTION
    )


def _read_previews(pipeline: Pipeline, outliers: tuple[Outlier, ...]) -> list[Any]:
    """Return the image or text of each row, or ``None`` if the source cannot be read again."""
    is_readable = pipeline.precomputed is None and pipeline.source.kind in ("image", "text")
    return [pipeline.source.item(row.id) if is_readable else None for row in outliers]
