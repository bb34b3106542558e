"""A cost whose matrix is stored, and may have batch dimensions."""

import torch
from torch import Tensor

from otdist._backends.base import Candidates
from otdist._numerics.error_bounds import estimate_entropic_error
from otdist._numerics.matmul import create_vector_product
from otdist._numerics.sparse import select_smallest
from otdist._transport.costs.base import Cost, Kernel, Scalars
from otdist._transport.costs.couplings import Coupling, DenseCoupling

# Keeps kernel entries, and their products with scalings, above float32's subnormal range.
_MIN_EXPONENT = -60


class StoredCost(Cost):
    """Every reduction is a few tensor operations, in the dtype of ``matrix``.

    Args:
        matrix: ``(..., n, m)``. For the exact solver, trailing points of mass zero are padding.
        entropic_error: Replaces the default allowance, which assumes an exact matrix.
        distances: The distances between the points, for the gradient at ``p = 1``.
    """

    def __init__(
        self,
        matrix: Tensor,
        a: Tensor,
        b: Tensor,
        relative_error: float = 0.0,
        entropic_error: Scalars | None = None,
        distances: Tensor | None = None,
    ) -> None:
        super().__init__(a, b, relative_error)
        self._matrix, self._entropic_error, self._distances = matrix, entropic_error, distances

    def compute_matrix(self) -> Tensor:
        return self._matrix

    def bound_product_cost(self, a: Tensor, b: Tensor) -> Tensor:
        return (create_vector_product(self._matrix)(b) * a).sum(-1, keepdim=True)

    def screen(
        self,
        f: Tensor,
        g: Tensor,
        k: int,
        transposes: tuple[bool, ...],
        jitter: float = 0.0,
        seed: int = 0,
    ) -> list[Candidates]:
        results = []
        for transpose in transposes:
            reduced = self._orient(transpose) - (f if transpose else g).unsqueeze(-2)
            parts = select_smallest(reduced.flatten(0, -2), k)
            values, indices = (part.unflatten(0, reduced.shape[:-1]) for part in parts)
            results.append(Candidates.from_smallest(values, indices, reduced.shape[-1]))
        return results

    def softmin(self, g: Tensor, epsilon: float, transpose: bool = False) -> Tensor:
        return self._normalize_rows(self._orient(transpose), g / epsilon, epsilon)[0]

    def build_kernel(self, g: Tensor, epsilon: float) -> Kernel:
        offsets = self.b.log().add_(g, alpha=1 / epsilon)
        f, entries = self._normalize_rows(self._matrix, offsets, epsilon)
        products = create_vector_product(entries), create_vector_product(entries.mT)
        return Kernel(f, g, epsilon, *products, entries)

    def build_plan(self, kernel: Kernel, f: Tensor, g: Tensor) -> Coupling:
        assert kernel.entries is not None
        u = (f - kernel.f).div_(kernel.epsilon).exp_().mul_(self.a)
        v = (g - kernel.g).div_(kernel.epsilon).exp_()
        return DenseCoupling(kernel.entries, u, v, self._distances)

    def estimate_entropic_error(self, epsilon: float, value: Scalars = 0.0) -> Scalars:
        if self._entropic_error is not None:
            return self._entropic_error
        ground_error = self.relative_error * abs(value)
        return estimate_entropic_error(ground_error, value, epsilon, self._matrix.dtype)

    def _orient(self, transpose: bool) -> Tensor:
        return self._matrix.mT if transpose else self._matrix

    @staticmethod
    def _normalize_rows(matrix: Tensor, offsets: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Return the soft minimum and the softmax of ``offsets - matrix / epsilon`` by row."""
        entries = torch.sub(offsets.unsqueeze(-2), matrix, alpha=1 / epsilon)
        maxima = entries.amax(-1, keepdim=True)
        sums = entries.sub_(maxima).clamp_min_(_MIN_EXPONENT).exp_().sum(-1, keepdim=True)
        entries.div_(sums)
        return sums.log_().add_(maxima).mul_(-epsilon).squeeze(-1), entries
