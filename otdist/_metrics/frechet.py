"""The Fréchet distance, and FID."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from otdist._data.embeddings import Embeddings
from otdist._data.measure import get_or_compute
from otdist._embedding.encoders.inception import FEATURE_DIM
from otdist._embedding.options import EmbeddingKeywords, EmbeddingOptions
from otdist._embedding.pipeline import Pipeline, check_comparable, open_pipelines
from otdist._gaussian.bures import compute_gaussian_table
from otdist._gaussian.factors import GaussianBatch, factor_gaussian, get_class_gaussians
from otdist._gaussian.gaussian import check_two_rows
from otdist._gaussian.moments import fit_gaussian_in_chunks
from otdist._metrics.inputs import PreparedInput, prepare_inputs
from otdist._metrics.label_distances import DEFAULT_RTOL
from otdist._runtime.context import ExecutionContext

_FID_ENCODER = "inception-fid"


def frechet_distance(a: Any, b: Any, *, device: torch.device | str | None = None) -> Tensor:
    """Return ``|m1 - m2|² + tr(S1) + tr(S2) - 2 tr((S1^½ S2 S1^½)^½)`` as a float64 0-d tensor.

    Covariances of rows divide by ``n - 1``. The value is differentiable in features, means and
    covariances.

    Args:
        a: Embeddings, an ``(n, d)`` tensor or array, or a :class:`Gaussian`.
        b: The same.
        device: Where to compute. By default the tensors' device, else CUDA if it is available.
    """
    a, b, device = prepare_inputs(a, b, device)

    def compute_distance(context: ExecutionContext) -> Tensor:
        left, right = _get_gaussian(a, "a", context), _get_gaussian(b, "b", context)
        pair_mask = torch.ones(1, 1, dtype=torch.bool, device=context.device)
        return compute_gaussian_table(left, right, pair_mask, DEFAULT_RTOL, context).values.view(())

    return ExecutionContext(device).retry_on_out_of_memory(compute_distance)


def _get_gaussian(prepared: PreparedInput, name: str, context: ExecutionContext) -> GaussianBatch:
    data, device = prepared.data, context.device
    if isinstance(data, Embeddings) and not _is_streamed(data, context):
        measure = prepared.get_measure(name, device, use_labels=False)
        check_two_rows(len(measure), name)
        return get_class_gaussians(measure, "gaussian", 1, context)

    def compute_factor() -> GaussianBatch:
        gaussian = fit_gaussian_in_chunks(data, context) if isinstance(data, Embeddings) else data
        return factor_gaussian(gaussian, name, device)

    return get_or_compute(prepared.cache, ("frechet", device), compute_factor)


def _is_streamed(data: Embeddings, context: ExecutionContext) -> bool:
    """Return True for rows from a file or an array that are too large to copy to a GPU at once."""
    needs_copy = data.input_device is None and context.device.type == "cuda"
    return needs_copy and data.features.nbytes > context.chunk_bytes


def fid(a: Any, b: Any, **options: Unpack[EmbeddingKeywords]) -> Tensor:
    """Return the Fréchet Inception Distance, as pytorch-fid or clean-fid computes it.

    Each input is a source of images, a ``mu``/``sigma`` file, or embeddings or statistics from
    the ``inception-fid`` encoder. The options are those of :func:`embed`.
    """
    options.setdefault("label_column", False)
    left, right = open_fid_pipelines(a, b, EmbeddingOptions(**options))
    return frechet_distance(left.read_summary(), right.read_summary(), device=options.get("device"))


def open_fid_pipelines(a: Any, b: Any, options: EmbeddingOptions) -> list[Pipeline]:
    """Open both inputs, and reject precomputed features that are not FID's."""
    pipelines = open_pipelines([("a", a), ("b", b)], _FID_ENCODER, options)
    for pipeline in pipelines:
        name, provenance, precomputed = pipeline.name, pipeline.provenance, pipeline.precomputed
        if (encoder := provenance.get("encoder", _FID_ENCODER)) != _FID_ENCODER:
            raise ValueError(f"{name} was made by {encoder}, but FID requires {_FID_ENCODER}")
        resize = provenance.get("resize", options.resize)
        if options.resize and resize != options.resize:
            raise ValueError(f"{name} was made with resize={resize!r}, not {options.resize!r}")
        if precomputed is not None and precomputed.dim != FEATURE_DIM:
            raise ValueError(
                f"{name} has {precomputed.dim} columns, but FID requires {FEATURE_DIM}"
            )
    check_comparable(pipelines)
    return pipelines
