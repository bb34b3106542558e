"""Sparsity patterns, sums by group, and selection of the smallest entries of a matrix."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

#: Exponents are clamped to this, far above the subnormal range where ``exp`` is slow.
MIN_EXPONENT = -300
# With smaller groups, two rounds of selection are no faster than one.
_MIN_SELECTION_GROUP_SIZE = 4


def sum_by_group(groups: Tensor, values: Tensor, group_count: int) -> Tensor:
    """Return ``bincount`` with weights, which CUDA rejects under deterministic algorithms."""
    return values.new_zeros(group_count).scatter_add_(0, groups, values)


def select_smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the ``k`` smallest values of each row and their indices, faster than ``topk``.

    Columns are divided into groups. The result lies in the ``k`` groups with the smallest minima.
    """
    n, m = values.shape
    group_size = math.isqrt(m // k)
    if group_size < _MIN_SELECTION_GROUP_SIZE:
        return values.topk(min(k, m), 1, largest=False, sorted=False)
    group_count = m // group_size
    stop = group_count * group_size
    if values.stride(1) == 1:
        minima = values[:, :stop].unflatten(1, (group_size, group_count)).amin(1)
    else:
        minima = values.T[:stop].unflatten(0, (group_size, group_count)).amin(0).T.contiguous()
    groups = minima.topk(k, 1, largest=False, sorted=False).indices
    members = groups[:, None] + torch.arange(0, stop, group_count, device=values.device)[:, None]
    remainder = torch.arange(stop, m, device=values.device).expand(n, -1)
    indices = torch.cat([members.flatten(1), remainder], 1)
    smallest, selected = values.gather(1, indices).topk(k, 1, largest=False, sorted=False)
    return smallest, indices.gather(1, selected)


@contextmanager
def ignore_sparse_warnings() -> Iterator[None]:
    """Ignore torch's warnings that CSR is in beta and that invariants are unchecked."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse ")
        yield


def compute_keys(indices: Tensor, column_count: int, transpose: bool) -> Tensor:
    """Return ``row * column_count + column`` for the column ``indices`` of each row.

    With ``transpose``, ``indices`` holds row indices for each column.
    """
    points = torch.arange(len(indices), device=indices.device)[:, None]
    rows, columns = (indices, points) if transpose else (points, indices)
    return (rows * column_count + columns).flatten()


class Pattern:
    """Distinct entries of an ``(n, m)`` matrix, sorted by row and then by column.

    Reductions take one value per entry. ``dim=1`` reduces each row, and ``dim=0`` each column.
    """

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = rows, columns, shape

    @classmethod
    def from_keys(cls, keys: Tensor, shape: tuple[int, int]) -> "Pattern":
        """Create a pattern from sorted distinct values of ``row * m + column``."""
        rows = keys // shape[1]
        return cls(rows, keys - rows * shape[1], shape)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def keys(self) -> Tensor:
        return self.rows * self.shape[1] + self.columns

    @cached_property
    def transposed(self) -> tuple["Pattern", Tensor]:
        """The pattern of the transpose, and the permutation of values into its order."""
        columns, order = self.columns.sort(stable=True)
        return Pattern(columns, self.rows[order], (self.shape[1], self.shape[0])), order

    @cached_property
    def _csr_indices(self) -> tuple[Tensor, Tensor]:
        boundaries = torch.arange(self.shape[0] + 1, device=self.rows.device)
        starts = torch.searchsorted(self.rows, boundaries, out_int32=len(self) < 2**31)
        return starts, self.columns.to(starts.dtype)

    def build_matrix(self, values: Tensor) -> Tensor:
        with ignore_sparse_warnings():
            return torch.sparse_csr_tensor(
                *self._csr_indices, values, self.shape, device=values.device, check_invariants=False
            )

    def sum(self, values: Tensor, dim: int) -> Tensor:
        return sum_by_group(self.rows if dim else self.columns, values, self.shape[1 - dim])

    def amin(self, values: Tensor, dim: int) -> Tensor:
        minima = values.new_full((self.shape[1 - dim],), torch.inf)
        return minima.scatter_reduce_(0, self.rows if dim else self.columns, values, "amin")

    def softmin(self, values: Tensor, epsilon: float, dim: int) -> Tensor:
        """Return ``-epsilon * log(sum(exp(-values / epsilon)))``."""
        minima = self.amin(values, dim)
        offsets = minima.index_select(0, self.rows if dim else self.columns)
        terms = offsets.sub_(values).div_(epsilon).clamp_min_(MIN_EXPONENT).exp_()
        return minima - epsilon * self.sum(terms, dim).log()

    def add_outer(self, f: Tensor, g: Tensor) -> Tensor:
        """Return ``f[row] + g[column]`` for each entry."""
        return f.index_select(0, self.rows) + g.index_select(0, self.columns)
