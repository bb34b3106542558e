"""Candidate sources in order of their distance to a target, corrected for sample size."""

import ast
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from typing_extensions import Unpack

from otdist._analysis.datasets import (
    AnalysisOptions,
    DatasetSummary,
    check_mapping,
    open_datasets,
)
from otdist._analysis.exports import write_csv
from otdist._analysis.permutation_test import draw_disjoint_samples
from otdist._data.embeddings import Embeddings
from otdist._data.validation import check_count
from otdist._metrics.inputs import PreparedInput
from otdist._metrics.registry import BoundMetric
from otdist._runtime import progress

_UNAUGMENTED = "unaugmented"
# The correction splits each dataset in two, and a covariance needs two rows.
_MIN_CORRECTED_ROWS = 4
# Scores within this many combined standard deviations are tied: about 95% of sampling noise.
_TIE_DEVIATIONS = 2

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class Ranked:
    """One candidate.

    Attributes:
        value: The corrected score, which is near 0, and may be negative, for a sample of the
            target's distribution. With ``correct=False``, the distance on all rows.
        spread: The score's standard deviation over the repeats.
        raw: The mean distance at ``size`` rows per dataset, before the correction.
        size: The number of rows per dataset in each comparison.
        rows: The candidate's row count.
        tied: Whether it is within two combined spreads of the previous or the next candidate.
        rank: From 1. A candidate that is tied with the first of a group has the same rank.
    """

    name: Any
    value: float
    spread: float | None
    raw: float
    size: int | None
    rows: int | None
    tied: bool
    rank: int


class Ranking(list[Ranked]):
    """The list of candidates, nearest first, with the names of the target and the metric.

    Attributes:
        datasets: How each source, in the order given, and then the target was read.
        notes: Caveats on the values, as sentences.
    """

    def __init__(
        self,
        candidates: Iterable[Ranked],
        target: str,
        metric: str,
        datasets: Iterable[DatasetSummary] = (),
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__(candidates)
        self.target, self.metric = target, metric
        self.datasets, self.notes = list(datasets), list(notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``otdist rank --json`` prints."""
        return {
            "target": self.target,
            "metric": self.metric,
            "ranking": list(map(asdict, self)),
            "sets": list(map(asdict, self.datasets)),
            "notes": list(self.notes),
        }

    def to_rows(self) -> list[list[Any]]:
        """Return a header row, and then one row per candidate."""
        header = ["name", "rank", "value", "spread", "raw", "size", "rows", "tied"]
        return [header, *([getattr(candidate, key) for key in header] for candidate in self)]

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(path, self.to_rows())


def rank(
    sources: Any,
    target: Any,
    *,
    metric: str | None = "otdd",
    augmentations: Mapping[Any, Any] | None = None,
    encoder: Any = None,
    correct: bool = True,
    samples: int = 1000,
    repeats: int = 8,
    **options: Unpack[AnalysisOptions],
) -> Ranking:
    """Sort the candidates by their distance to ``target``, nearest first.

    Distances between finite samples favor large datasets and low-variance ones. So all candidates
    are compared at one size, as ``D(a, b) - D(a, a') / 2 - D(b, b') / 2``, where ``a, a'`` and
    ``b, b'`` are disjoint samples.

    Args:
        sources: A mapping from names to anything that :func:`otdist.embed` reads. With
            ``augmentations``, one such source.
        metric: As for :func:`otdist.pairwise`.
        augmentations: A mapping from names to transforms, each a callable or text such as
            ``"RandomRotation(15)"``. The source itself is ranked too, as ``"unaugmented"``.
        correct: If false, sort by the uncorrected distance on all rows.
        samples: The comparison size is the minimum of this and half the smallest row count.
        repeats: The number of times that the samples are drawn.
        options: Those of :func:`otdist.embed` and of the metric.
    """
    check_count(samples, "samples", 2)
    check_count(repeats, "repeats", 2)
    transforms = None
    if augmentations is not None:
        sources = _repeat_source(sources, augmentations)
        base = options.get("transform")
        augmented = [_build_transform(each, base) for each in augmentations.values()]
        transforms = [base, *augmented, base]
    check_mapping(sources, "sources")
    named_sources, metrics = [*sources.items(), ("target", target)], [metric] if metric else None
    datasets = open_datasets(named_sources, encoder, options, metrics, transforms=transforms)
    inputs = datasets.read(needs_rows=correct)
    (bound_metric,) = datasets.metrics
    names = [pipeline.name for pipeline in datasets.pipelines]
    row_counts = [prepared.data.count_rows() for prepared in inputs]

    if correct:
        size = _choose_sample_size(names, row_counts, samples)
        rows = list(map(PreparedInput.get_embeddings, inputs, names))
        seed = options.get("seed", 0)
        scores, raw = _compute_scores(rows[:-1], rows[-1], bound_metric, size, repeats, seed)
    else:
        size, raw = None, [bound_metric.compute_value(each, inputs[-1]) for each in inputs[:-1]]
        scores = [[value] for value in raw]
    candidates = _sort_candidates(list(sources), scores, raw, size, row_counts)
    return Ranking(candidates, names[-1], bound_metric.name, *datasets.summarize(inputs))


def _choose_sample_size(names: list[str], row_counts: list[int | None], samples: int) -> int:
    row_count, name = min(zip((count or 0 for count in row_counts), names, strict=True))
    if row_count < _MIN_CORRECTED_ROWS:
        raise ValueError(
            f"correct=True requires at least {_MIN_CORRECTED_ROWS} rows per dataset, "
            f"but {name!r} has {row_count}"
        )
    return min(samples, row_count // 2)


def _compute_scores(
    sources: list[Embeddings],
    target: Embeddings,
    metric: BoundMetric,
    size: int,
    repeats: int,
    seed: int | None,
) -> tuple[list[list[float]], list[float]]:
    """Return each source's corrected scores, and its mean uncorrected distance."""

    def compute_distance(a: PreparedInput, b: PreparedInput) -> float:
        # In one direction, KL's bias grows with a's variance, and no subtraction removes it.
        with progress.use_listener(None):
            value = metric.compute_value(a, b)
            return value if metric.entry.is_symmetric else (value + metric.compute_value(b, a)) / 2

    scores: list[list[float]] = [[] for _ in sources]
    raw = [0.0] * len(sources)
    counter = progress.ProgressCounter("Ranking", repeats * len(sources))
    seeds = np.random.SeedSequence(seed).generate_state(2 * repeats).reshape(-1, 2)
    for source_seed, target_seed in seeds.tolist():
        target_halves = draw_disjoint_samples(target, (size, size), target_seed)
        target_self_term = compute_distance(*target_halves)
        for i, source in enumerate(sources):
            # Sources of equal length get the same rows, so augmentations are compared in pairs.
            halves = draw_disjoint_samples(source, (size, size), source_seed)
            cross_terms = list(map(compute_distance, halves, target_halves))
            correction = (compute_distance(*halves) + target_self_term) / 2
            # One score per half: averaging them would cancel their sampling errors, and the
            # spread would underestimate that of the full dataset.
            scores[i] += [value - correction for value in cross_terms]
            raw[i] += statistics.fmean(cross_terms) / repeats
            counter.add()
    return scores, raw


def _sort_candidates(
    names: list[Any],
    scores: list[list[float]],
    raw: list[float],
    size: int | None,
    row_counts: list[int | None],
) -> Iterable[Ranked]:
    values = [statistics.fmean(each) for each in scores]
    spreads = [statistics.stdev(each) if len(each) > 1 else None for each in scores]
    order = sorted(range(len(names)), key=values.__getitem__)

    def is_tie(i: int, j: int) -> bool:
        combined_spread = math.hypot(spreads[i] or 0, spreads[j] or 0)
        return values[j] - values[i] <= _TIE_DEVIATIONS * combined_spread

    tied = {i for pair in itertools.pairwise(order) if is_tie(*pair) for i in pair}
    group_start = 0
    for position, i in enumerate(order):
        if not is_tie(order[group_start], i):
            group_start = position
        yield Ranked(
            names[i], values[i], spreads[i], raw[i], size, row_counts[i], i in tied, group_start + 1
        )


def _repeat_source(source: Any, augmentations: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return ``source`` under the name of each augmentation, after ``"unaugmented"``."""
    check_mapping(augmentations, "augmentations")
    if _UNAUGMENTED in augmentations:
        raise ValueError(f"augmentations cannot have an entry named {_UNAUGMENTED!r}")
    if isinstance(source, Mapping):
        if len(source) != 1:
            raise ValueError(f"augmentations (--augment) takes one source, not {len(source)}")
        (source,) = source.values()
    if hasattr(source, "__next__"):
        raise ValueError("augmentations requires a source that can be reread, not an iterator")
    return dict.fromkeys([_UNAUGMENTED, *augmentations], source)


def _build_transform(augmentation: Any, base: Transform | None) -> Transform:
    """Return ``augmentation``, a callable or text, followed by ``base``."""
    if not callable(augmentation) and not isinstance(augmentation, str):
        raise ValueError(f"an augmentation must be a callable or text, not {augmentation!r}")
    steps = _parse_transforms(augmentation) if isinstance(augmentation, str) else [augmentation]
    if base is not None:
        steps.append(base)
    if len(steps) == 1:
        return steps[0]
    from torchvision.transforms import Compose

    return Compose(steps)


def _parse_transforms(text: str) -> list[Transform]:
    """Parse text such as ``"RandomCrop(24), Resize(32)"``, without executing it."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        return list(map(_parse_call, tree.elts if isinstance(tree, ast.Tuple) else [tree]))
    except (SyntaxError, ValueError, TypeError) as error:
        raise ValueError(
            f"{text!r} is not a torchvision transform with literal arguments, "
            f"such as 'RandomRotation(15)': {error}"
        ) from error


def _parse_call(node: ast.expr) -> Transform:
    from torchvision.transforms import v2

    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    transform_type = getattr(v2, call.func.id, None) if isinstance(call.func, ast.Name) else None
    if not (isinstance(transform_type, type) and issubclass(transform_type, v2.Transform)):
        raise ValueError(f"torchvision.transforms.v2 has no {ast.unparse(call.func)}")
    keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return transform_type(*map(ast.literal_eval, call.args), **keywords)
