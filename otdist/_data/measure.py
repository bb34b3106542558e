"""The engine's one dataset container."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings
from otdist._data.labels import check_no_ignore_index
from otdist._data.validation import ClassNames
from otdist._numerics.error_bounds import sum_accurately
from otdist._numerics.sparse import sum_by_group
from otdist._runtime.context import ExecutionContext
from otdist._runtime.memory import allocate

_T = TypeVar("_T")

# Below this size, a float64 copy takes less time than a query of the device's free memory.
_ALWAYS_STORED_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Measure:
    """The rows of a dataset that have mass, on one device. Unlabeled rows form one class.

    Attributes:
        features: ``(n, d)``, in the caller's dtype. Those of a loss may have batch dimensions.
        mass: ``(n,)`` float64, positive and summing to 1.
        class_index: ``(n,)`` indices into ``classes``.
        origin: ``(d,)`` float64. Rows are measured from this point, to avoid cancellation.
        is_uniform: Whether the masses are known to be equal.
        row_indices: The indices of these rows in the dataset, if it has rows of weight zero.
        stored_points: ``features - origin`` in float64, if that copy is stored.
        cache: What has been fitted to these rows.
    """

    features: Tensor
    mass: Tensor
    class_index: Tensor
    classes: ClassNames
    origin: Tensor
    is_uniform: bool = False
    row_indices: Tensor | None = None
    stored_points: Tensor | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_embeddings(
        cls, data: Embeddings, device: torch.device, *, use_labels: bool
    ) -> "Measure":
        data = data if data.features.device == device else data.to(device)
        features, n = data.features, len(data)
        if use_labels and data.class_index is not None and data.classes is not None:
            class_index, classes = data.class_index, data.classes
        else:
            class_index, classes = torch.zeros(n, dtype=torch.int64, device=device), (0,)
        origin = features[0].detach().double()
        if data.weights is None:
            mass = torch.full((n,), 1 / n, dtype=torch.float64, device=device)
        else:
            mass = data.weights / sum_accurately(data.weights)
        measure = cls(features, mass, class_index, classes, origin, data.weights is None)
        if data.weights is not None and len(row_indices := mass.nonzero()[:, 0]) < n:
            measure = replace(measure.extract(row_indices), row_indices=row_indices)
        check_no_ignore_index(measure.classes, measure.class_index)
        return measure

    def __len__(self) -> int:
        return self.mass.shape[-1]

    @property
    def dim(self) -> int:
        return self.features.shape[-1]

    @property
    def class_masses(self) -> Tensor:
        return sum_by_group(self.class_index, self.mass, len(self.classes))

    @property
    def class_sizes(self) -> Tensor:
        return self.class_index.bincount()

    def extract(self, rows: Tensor) -> "Measure":
        """Return ``rows`` as an independent measure, with its own origin and no empty class."""
        present, class_index = self.class_index[rows].unique(return_inverse=True)
        classes: ClassNames = tuple(self.classes[index] for index in present.tolist())
        features, mass = self.features[rows], self.mass[rows]
        origin = features[0].detach().double()
        return Measure(
            features, mass / sum_accurately(mass), class_index, classes, origin, self.is_uniform
        )

    def select(self, rows: slice | Tensor, mass: Tensor | None = None) -> "Measure":
        """Return ``rows`` with the same origin and class numbering, and optionally new masses."""
        mass = self.mass[rows] if mass is None else mass
        return Measure(
            self.features[rows],
            mass / sum_accurately(mass),
            self.class_index[rows],
            self.classes,
            self.origin,
            stored_points=None if self.stored_points is None else self.stored_points[rows],
        )

    def pad_classes(
        self, batches: Iterable[tuple[list[int], int]]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each list of classes and a length, yield the classes, their rows and their masses.

        A class is padded to that length with copies of its first row, of mass zero.
        """
        counts = self.class_sizes
        order, starts = self.class_index.argsort(stable=True), counts.cumsum(0) - counts
        for batch, length in batches:
            classes = counts.new_tensor(batch)
            offsets = torch.arange(length, device=counts.device)
            is_row = offsets < counts[classes, None]
            rows = order[starts[classes, None] + offsets * is_row]
            yield classes, rows, self.mass[rows] * is_row

    def get_points(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return ``features[rows] - origin`` in float64."""
        if self.stored_points is not None:
            return self.stored_points[rows]
        return self.features[rows] + -self.origin  # Subtraction rejects boolean features.

    @cached_property
    def squared_norms(self) -> Tensor:
        """The squared distance of each row from ``origin``."""
        norms = [self.get_points(rows).norm(dim=1) for rows in self._split_rows()]
        return torch.cat(norms).square()

    def compute_weighted_sum(self, weights: Tensor) -> Tensor:
        """Return ``weights @ get_points()``."""
        sums = [weights[rows] @ self.get_points(rows) for rows in self._split_rows()]
        return torch.stack(sums).sum(0)

    def _split_rows(self) -> list[slice]:
        if self.stored_points is not None:
            return [slice(None)]
        # The default budget, because a cached value can outlive the context of a call.
        return list(ExecutionContext(self.mass.device).split_chunks(len(self), 8 * self.dim))


def center_measures(a: Measure, b: Measure, context: ExecutionContext) -> tuple[Measure, Measure]:
    """Return both measures detached, with their common mean as the origin.

    Inner products of rows cancel least around that point.
    """
    sums = [
        measure.mass[rows] @ measure.features[rows].detach().double()
        for measure in (a, b)
        for rows in context.split_chunks(len(measure), 8 * a.dim)
    ]
    origin = torch.stack(sums).sum(0) / 2
    is_stored = _should_store_points(8 * a.dim * (len(a) + len(b)), context)

    def center(measure: Measure) -> Measure:
        features, points = measure.features.detach(), None
        if is_stored:
            points = allocate(tuple(features.shape), torch.float64, context.device)
            for rows in context.split_chunks(len(measure), 8 * a.dim):
                points[rows].copy_(features[rows]).sub_(origin)
        return replace(measure, features=features, origin=origin, stored_points=points)

    return center(a), center(b)


def _should_store_points(size: int, context: ExecutionContext) -> bool:
    # A GPU converts rows about as fast as it reads a float64 copy of them.
    is_cpu = context.device.type == "cpu"
    return size < _ALWAYS_STORED_BYTES or (is_cpu and size <= context.get_storage_bytes())


def get_or_compute(cache: dict[Any, Any], key: Any, compute: Callable[[], _T]) -> _T:
    if key not in cache:
        # A tensor created in inference mode could not take part in a later backward pass.
        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            cache[key] = compute()
    return cache[key]
