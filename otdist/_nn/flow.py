"""Gradient flow of one dataset toward another."""

from typing import Any

import torch

from otdist._data.embeddings import Embeddings, as_embeddings
from otdist._data.validation import check_between, check_count
from otdist._metrics.inputs import PreparedInput
from otdist._metrics.otdd import otdd
from otdist._nn.base import copy_reference_rows, get_loss_dtype


def flow(
    source: Embeddings, target: Embeddings, *, steps: int = 20, rate: float = 0.1, **options: Any
) -> Embeddings:
    """Return ``source`` after gradient descent on OTDD (Alvarez-Melis and Fusi, 2021).

    Only the features of the result differ from ``source``, which is not modified.

    Args:
        steps: The number of gradient steps.
        rate: The step size, applied to each row's gradient per unit of mass. At ``p = 2`` and a
            label weight of 1, rates up to about 0.25 decrease the distance.
        options: The options of :func:`otdist.otdd`.
    """
    check_count(steps, "steps", 0)
    check_between(rate, "rate", 0, torch.inf)
    source = as_embeddings(source, "source")
    moved = source.to(source.features.device)
    reference = PreparedInput(copy_reference_rows(target).to(moved.features.device))
    with torch.inference_mode(False), torch.enable_grad():
        features = moved.features.detach().to(get_loss_dtype(moved.features), copy=True)
        weights = features.new_ones(len(features)) if moved.weights is None else moved.weights
        step_sizes = (rate * weights.sum() / weights).where(weights > 0, 0)
        step_sizes = step_sizes.to(features.dtype)[:, None]
        for _ in range(steps):
            moved.features = features.requires_grad_()
            (gradient,) = torch.autograd.grad(otdd(moved, reference, **options).value, features)
            features = features.detach() - step_sizes * gradient
    moved.features = features
    return moved
