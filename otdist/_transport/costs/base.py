"""The interface through which the solvers access a cost matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._backends.base import Candidates
from otdist._transport.costs.couplings import Coupling

#: A float, or a NumPy array with one float per problem of a batch.
Scalars = Any


def to_scalars(values: Tensor) -> Scalars:
    """Copy ``(..., 1)`` values to the host, without their last dimension."""
    return np.array(values.tolist())[..., 0][()]


@dataclass(frozen=True)
class Kernel:
    """``K = exp((f + g - C) / epsilon) * b``, as its products with vectors. Its rows sum to 1."""

    f: Tensor
    g: Tensor
    epsilon: float
    multiply: Callable[[Tensor], Tensor]
    multiply_transposed: Callable[[Tensor], Tensor]
    entries: Tensor | None = None  # if the cost stores them


class Cost(ABC):
    """A non-negative ``(n, m)`` matrix ``C``, with the marginals ``a`` and ``b``.

    If the matrix has leading batch dimensions, so does every vector.

    Attributes:
        relative_error: A bound on the error of an entry of :meth:`compute_matrix`.
    """

    def __init__(self, a: Tensor, b: Tensor, relative_error: float) -> None:
        self.a, self.b, self.relative_error = a, b, relative_error
        self.shape = a.shape[-1], b.shape[-1]

    @cached_property
    def mean(self) -> Scalars:
        """An upper bound on the cost of the independent coupling."""
        return to_scalars(self.bound_product_cost(self.a, self.b))

    @abstractmethod
    def compute_matrix(self) -> Tensor: ...

    @abstractmethod
    def bound_product_cost(self, a: Tensor, b: Tensor) -> Tensor:
        """Return an upper bound on ``aᵀ C b`` for two probability vectors, shaped ``(..., 1)``."""

    @abstractmethod
    def screen(
        self,
        f: Tensor,
        g: Tensor,
        k: int,
        transposes: tuple[bool, ...],
        jitter: float = 0.0,
        seed: int = 0,
    ) -> list[Candidates]:
        """Return about ``k`` small entries of each row or column, and a bound on all the others.

        Args:
            transposes: One result for each: False for the rows of ``C - g``, and True for the
                columns of ``C - f``.
            jitter: The size of the noise, drawn from ``seed``, that may be added to break ties.
        """

    @abstractmethod
    def softmin(self, g: Tensor, epsilon: float, transpose: bool = False) -> Tensor:
        """Return ``-epsilon * log(sum_j exp((g_j - C_ij) / epsilon))`` along rows, or columns."""

    @abstractmethod
    def build_kernel(self, g: Tensor, epsilon: float) -> Kernel:
        """Return the kernel of ``g`` and its soft c-transform. It invalidates earlier kernels."""

    @abstractmethod
    def build_plan(self, kernel: Kernel, f: Tensor, g: Tensor) -> Coupling:
        """Return the entropic plan of ``f`` and ``g``, which are near those of ``kernel``."""

    @abstractmethod
    def estimate_entropic_error(self, epsilon: float, value: Scalars = 0.0) -> Scalars:
        """Return the allowance for rounding in an entropic value, at the current precision."""

    def increase_precision(self) -> bool:
        """Move the reductions to the next precision. Return False if there is none."""
        return False

    def limit_entropic_error(self, epsilon: float, max_error: float) -> None:
        """Increase the precision until the allowance is at most ``max_error``, if it can be."""
        while np.greater(self.estimate_entropic_error(epsilon), max_error).any():
            if not self.increase_precision():
                return

    def release(self) -> None:  # noqa: B027 (optional)
        """Free the tensors that can be recomputed."""

    def compute_soft_transform(self, g: Tensor, epsilon: float, transpose: bool = False) -> Tensor:
        """Return the potentials that give the entropic plan of ``g`` exact row or column sums."""
        log_mass = (self.a if transpose else self.b).log()
        return self.softmin(torch.add(g, log_mass, alpha=epsilon), epsilon, transpose)
