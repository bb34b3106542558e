"""The first step of every analysis: open the sources, choose the metrics, encode each source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from otdist._analysis.exports import check_output_paths
from otdist._data.embeddings import Embeddings
from otdist._data.sampling import assign_pseudo_labels
from otdist._data.validation import check_choice, check_same_columns, format_names
from otdist._embedding.alignment import align_columns, has_measurements, standardize_columns
from otdist._embedding.options import EmbeddingKeywords, EmbeddingOptions
from otdist._embedding.pipeline import Pipeline, check_comparable, embed_to_file, open_pipelines
from otdist._embedding.sources.saved import load
from otdist._gaussian.gaussian import Gaussian
from otdist._metrics.inputs import PreparedInput
from otdist._metrics.registry import SHARED_OPTIONS, BoundMetric, MetricOptions, bind_metrics
from otdist._runtime.distributed import Ranks

_FEATURE_SCALINGS = "auto", "standard", "none"
_SCALING_NOTE = (
    "Columns are standardized over all inputs; feature_scaling='none' (--feature-scaling none) "
    "keeps their units."
)


class AnalysisOptions(EmbeddingKeywords, MetricOptions, total=False):
    """The options of :func:`otdist.embed` and of the metrics, and ``feature_scaling``."""

    feature_scaling: str


@dataclass(frozen=True)
class DatasetSummary:
    """How one input was read.

    Attributes:
        path: The input's path, or its name if it is not a file or directory.
        rows: ``None`` for statistics that do not record a row count.
        columns: The number of features, of which a table's category has one per value.
        notes: Counts of the items that were skipped, truncated or left out of a sample.
        label_source: Where the labels come from, such as ``"column 'label'"``, or ``None``.
        used_columns: The inferred type of each table column that was read as data.
        excluded_columns: The type of each other column but the label, or why it is excluded.
        feature_scaling: ``"standard"`` if the features were standardized, otherwise ``"none"``.
    """

    path: str
    rows: int | None
    columns: int
    classes: int | None
    encoder: str | None
    provenance: dict[str, str]
    notes: dict[str, int]
    label_source: str | None
    used_columns: dict[str, str]
    excluded_columns: dict[str, str]
    feature_scaling: str

    @classmethod
    def from_data(
        cls, pipeline: Pipeline, data: Embeddings | Gaussian, feature_scaling: str = "none"
    ) -> "DatasetSummary":
        report = pipeline.report
        classes = data.classes if isinstance(data, Embeddings) else None
        if isinstance(data, Embeddings):
            label_source = report["label_source"] or "k-means pseudo-labels"
            report = report | {"label_source": label_source if classes else None}
        return cls(
            pipeline.name,
            rows=len(data) if isinstance(data, Embeddings) else data.count,
            columns=data.dim,
            classes=len(classes) if classes else None,
            encoder=data.provenance.get("encoder"),
            provenance={key: value for key, value in data.provenance.items() if key != "schema"},
            notes=dict(data.notes),
            feature_scaling=feature_scaling,
            **report,
        )

    def describe(self) -> list[str]:
        """Return one line of counts, and a line each for the used and the excluded columns."""
        parts = ["statistics" if self.rows is None else f"{self.rows:,} rows"]
        parts.append(f"{self.columns:,} columns")
        if self.classes is not None:
            parts.append(f"{self.classes:,} classes")
        if self.encoder:
            parts.append(f"encoder {self.encoder}")
        if (precision := self.provenance.get("precision", "float32")) != "float32":
            parts.append(f"in {precision}")
        parts += [f"{count:,} {note}" for note, count in self.notes.items()]
        if self.label_source:
            parts.append(f"labels from {self.label_source}")
        lines = [f"{self.path}: {', '.join(parts)}"]
        for heading, columns in (("used", self.used_columns), ("excluded", self.excluded_columns)):
            groups = [
                f"{format_names([name for name in columns if columns[name] == kind])} ({kind})"
                for kind in dict.fromkeys(columns.values())
            ]
            lines += [f"   {heading}: {'; '.join(groups)}"] if groups else []
        return lines


def describe_pair(a: DatasetSummary, b: DatasetSummary) -> Iterator[str]:
    for letter, summary in (("A", a), ("B", b)):
        first, *others = summary.describe()
        yield from (f"{letter}  {first}", *others)


@dataclass
class Datasets:
    """Sources that are open and comparable but not yet encoded, and the metrics to run on them.

    Attributes:
        metrics: ``read`` replaces them if a source turns out to have only withheld labels.
        feature_scaling: ``read`` resolves ``"auto"`` to ``"standard"`` or ``"none"``.
        bind_unlabeled: Returns the metrics, given the name of a source without labels.
    """

    pipelines: list[Pipeline]
    metrics: list[BoundMetric]
    feature_scaling: str = "none"
    bind_unlabeled: Callable[[str], list[BoundMetric]] | None = None

    @property
    def seed(self) -> int:
        return self.pipelines[0].options.seed or 0

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.pipelines[0].options.group)

    def read(self, samples: int | None = None, *, needs_rows: bool = False) -> list[PreparedInput]:
        """Encode each source, keeping only its statistics if nothing needs its rows.

        The results have the same features, with one encoding and one scale of table columns.
        """
        needs_rows |= samples is not None
        needs_rows |= any(metric.entry.requires != "statistics" for metric in self.metrics)
        names = [pipeline.name for pipeline in self.pipelines]
        inputs: list[Embeddings | Gaussian] = []
        for pipeline in self.pipelines:
            data = pipeline.read_sample(samples) if needs_rows else pipeline.read_summary()
            inputs.append(data.detached() if isinstance(data, Embeddings) else data)
            if isinstance(data, Embeddings) and data.classes is None:
                self.drop_labels(pipeline.name)
            if "columns" not in inputs[0].provenance:  # Fail before the next source is encoded.
                check_same_columns(inputs[0].dim, data.dim, (names[0], pipeline.name))
        inputs = align_columns(inputs, names)
        if self.feature_scaling == "auto":
            self.feature_scaling = "standard" if has_measurements(inputs) else "none"
        if self.feature_scaling == "standard":
            inputs = standardize_columns(inputs)
        if count := max(metric.options.get("pseudo_labels") or 0 for metric in self.metrics):
            inputs = [
                assign_pseudo_labels(data, count, self.seed)
                if isinstance(data, Embeddings)
                else data
                for data in inputs
            ]
        return list(map(PreparedInput, inputs))

    def drop_labels(self, name: str) -> None:
        """Switch to metrics that need no labels, because the source ``name`` has none."""
        if self.bind_unlabeled is not None:
            self.metrics, self.bind_unlabeled = self.bind_unlabeled(name), None

    def summarize(self, inputs: Sequence[PreparedInput]) -> tuple[list[DatasetSummary], list[str]]:
        """Return a summary of each input, and a note for each whose encoder cannot be verified."""
        summaries = [
            DatasetSummary.from_data(pipeline, prepared.data, self.feature_scaling)
            for pipeline, prepared in zip(self.pipelines, inputs, strict=True)
        ]
        any_encoder = any(summary.encoder for summary in summaries)
        notes = [
            f"{summary.path} has no record of its encoder or resize rule; they are taken to match."
            for summary, pipeline in zip(summaries, self.pipelines, strict=True)
            if not summary.encoder and (any_encoder or _has_unknown_origin(pipeline))
        ]
        return summaries, notes + [_SCALING_NOTE] * (self.feature_scaling == "standard")


def _has_unknown_origin(pipeline: Pipeline) -> bool:
    return isinstance(pipeline.precomputed, Gaussian) and not pipeline.provenance


def open_datasets(
    sources: Sequence[tuple[Any, Any]],
    encoder: Any,
    options: AnalysisOptions,
    metrics: Sequence[str] | None,
    *,
    unlabeled_metrics: Sequence[str] | None = None,
    transforms: Sequence[Any] | None = None,
) -> Datasets:
    """Validate all that can be validated before an encoder runs.

    Args:
        sources: ``(name, source)`` pairs.
        metrics: Their names. ``None`` is OTDD if every source has labels, and otherwise Fréchet.
        unlabeled_metrics: Replaces ``metrics`` if a source has no labels. Otherwise that is an
            error for a metric that requires them.
        transforms: One for each source, in place of the ``transform`` option.
    """
    if metrics is None:
        metrics, unlabeled_metrics = ["otdd"], ["frechet"]
    keywords: dict[str, Any] = dict(options)
    feature_scaling = keywords.pop("feature_scaling", "auto")
    check_choice(feature_scaling, "feature_scaling", _FEATURE_SCALINGS)
    embedding_names = EmbeddingKeywords.__annotations__.keys()
    embedding = EmbeddingOptions(**{name: keywords[name] for name in embedding_names & keywords})
    for name in embedding_names - SHARED_OPTIONS:
        keywords.pop(name, None)
    bound_metrics = bind_metrics(metrics, keywords)

    pipelines = open_pipelines(sources, encoder, embedding, transforms)
    check_comparable(pipelines)

    requiring = [metric.name for metric in bound_metrics if metric.entry.requires == "labels"]

    def bind_unlabeled(name: str) -> list[BoundMetric]:
        if unlabeled_metrics is None:
            raise ValueError(
                f"{name} has no labels, which {requiring[0]} requires; use the metric "
                "wasserstein or frechet, or pass pseudo_labels= (--pseudo-labels)"
            )
        try:
            return bind_metrics(unlabeled_metrics, keywords)
        except ValueError as error:
            raise ValueError(f"{name} has no labels, and {error}") from None

    needs_labels = requiring and options.get("pseudo_labels") is None
    datasets = Datasets(
        pipelines, bound_metrics, feature_scaling, bind_unlabeled if needs_labels else None
    )
    for pipeline in pipelines:
        if not pipeline.has_labels:
            datasets.drop_labels(pipeline.name)
    return datasets


def check_mapping(value: Any, name: str) -> None:
    if not isinstance(value, Mapping) or not value:
        raise ValueError(f"{name} must be a mapping from names, with at least one entry")


def save_dataset(
    source: Path,
    output: Path,
    *,
    encoder: Any = None,
    statistics: bool,
    float16: bool,
    **options: Unpack[EmbeddingKeywords],
) -> DatasetSummary:
    """Encode ``source`` into a file of embeddings, or of their mean and covariance."""
    check_output_paths([source], output)
    if output.suffix.lower() == ".npy":
        raise ValueError(f"{output}: a .npy file cannot hold provenance; use .safetensors or .npz")
    if statistics and float16:
        raise ValueError("statistics are always saved in float64; remove --float16")
    pipeline = Pipeline(source, encoder, EmbeddingOptions(**options))
    ranks = Ranks(options.get("group"))
    if statistics:
        data = pipeline.read_summary()
        if isinstance(data, Embeddings):
            data = Gaussian.fit(data, device=options.get("device"))
        ranks.run_on_first(lambda: data.save(output))
    else:
        embed_to_file(pipeline, output, half=float16)
    return ranks.run_on_first(lambda: DatasetSummary.from_data(pipeline, load(output)))
