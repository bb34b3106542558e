"""The public names."""

from otdist._analysis.compare import Comparison, MetricResult, compare_datasets
from otdist._analysis.correlate import Correlation, correlate
from otdist._analysis.explain import Explanation, explain
from otdist._analysis.pairwise import Pairwise, pairwise
from otdist._analysis.rank import Ranked, Ranking, rank
from otdist._data.embeddings import Embeddings
from otdist._embedding.cache import clear_cache
from otdist._embedding.pipeline import embed, embed_batches
from otdist._embedding.sources.saved import load
from otdist._gaussian.gaussian import Gaussian
from otdist._gaussian.moments import Moments
from otdist._gaussian.sqrtm import sqrtm
from otdist._metrics.frechet import fid, frechet_distance
from otdist._metrics.kl import kl_divergence
from otdist._metrics.label_distances import label_distances
from otdist._metrics.mmd import mmd
from otdist._metrics.otdd import otdd, wasserstein
from otdist._metrics.result import Plan, Result
from otdist._runtime.errors import (
    BackendWarning,
    ConvergenceWarning,
    InsufficientMemoryError,
    MissingFileError,
)
from otdist._transport.entropic import Sinkhorn
from otdist._transport.exact import Certified
from otdist._transport.geomloss import GeomLoss

__all__ = [
    "BackendWarning",
    "Certified",
    "Comparison",
    "ConvergenceWarning",
    "Correlation",
    "Embeddings",
    "Explanation",
    "Gaussian",
    "GeomLoss",
    "InsufficientMemoryError",
    "MetricResult",
    "MissingFileError",
    "Moments",
    "Pairwise",
    "Plan",
    "Ranked",
    "Ranking",
    "Result",
    "Sinkhorn",
    "clear_cache",
    "compare_datasets",
    "correlate",
    "embed",
    "embed_batches",
    "explain",
    "fid",
    "frechet_distance",
    "kl_divergence",
    "label_distances",
    "load",
    "mmd",
    "otdd",
    "pairwise",
    "rank",
    "sqrtm",
    "wasserstein",
]
