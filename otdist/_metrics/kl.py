"""The Kullback-Leibler divergence between fitted Gaussians."""

from typing import Any

import torch
from torch import Tensor

from otdist._data.measure import get_or_compute
from otdist._data.validation import check_between
from otdist._gaussian.gaussian import Gaussian
from otdist._metrics.inputs import PreparedInput, prepare_inputs

# A pivot below this fraction of its variance is within rounding error of 0.
_MIN_RELATIVE_PIVOT = 1e-12


def kl_divergence(
    a: Any, b: Any, *, shrinkage: float = 0.01, device: torch.device | str | None = None
) -> Tensor:
    """Return ``KL(N_a ‖ N_b)`` in nats, as a differentiable float64 tensor.

    Args:
        a: Embeddings, ``(n, d)`` features or a :class:`Gaussian`. Covariances divide by ``n - 1``.
        b: The same.
        shrinkage: Each covariance becomes ``(1 - shrinkage) S + shrinkage tr(S) / d I``. Without
            it the divergence is infinite wherever a covariance is singular, as most real ones are.
    """
    check_between(shrinkage, "shrinkage", 0, 1, closed=True)
    a, b, device = prepare_inputs(a, b, device)
    a_mean, a_factor = _get_mean_and_factor(a, "a", shrinkage, device)
    b_mean, b_factor = _get_mean_and_factor(b, "b", shrinkage, device)
    columns = torch.cat([a_factor, (a_mean - b_mean)[:, None]], 1)
    quadratic_terms = torch.linalg.solve_triangular(b_factor, columns, upper=False).square().sum()
    log_ratio = (b_factor.diagonal() / a_factor.diagonal()).log().sum()
    return ((quadratic_terms - a.data.dim) / 2 + log_ratio).clamp_min(0)


def _get_mean_and_factor(
    prepared: PreparedInput, name: str, shrinkage: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the mean, and the lower Cholesky factor of the shrunk covariance."""

    def compute_mean_and_factor() -> tuple[Tensor, Tensor]:
        data = prepared.data
        fitted = data if isinstance(data, Gaussian) else Gaussian.fit(data, device=device)
        fitted = fitted.to(device)
        variances = fitted.covariance.diagonal()
        target = torch.diag(shrinkage * variances.mean().expand_as(variances))
        shrunk = (1 - shrinkage) * fitted.covariance + target
        factor, status = torch.linalg.cholesky_ex(shrunk)
        if status or (factor.diagonal().square() <= _MIN_RELATIVE_PIVOT * shrunk.diagonal()).any():
            advice = "raise shrinkage" if variances.any() else "its rows are all the same"
            raise ValueError(
                f"the covariance of {name} is singular, so the divergence is not finite; {advice}"
            )
        return fitted.mean, factor

    return get_or_compute(prepared.cache, ("kl", device, shrinkage), compute_mean_and_factor)
