"""The table of Wasserstein costs between the rows of each pair of classes."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from otdist._backends.dispatch import requires_backend
from otdist._data.measure import Measure, center_measures
from otdist._gaussian.bures import LabelTable
from otdist._numerics.error_bounds import sum_accurately
from otdist._numerics.sparse import Pattern
from otdist._runtime import progress
from otdist._runtime.context import ExecutionContext
from otdist._runtime.errors import ConvergenceWarning
from otdist._transport import stored_simplex
from otdist._transport.costs.couplings import Coupling, SparseCoupling
from otdist._transport.costs.stored import StoredCost
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.exact import Certified
from otdist._transport.gradient import attach_plan_gradient

# A batch pads its classes by at most this factor, or to this many rows, where padding is free.
_MAX_PADDING_RATIO, _FREE_PADDING_SIZE = 1.5, 32


class _ClassBatch(NamedTuple):
    """Classes of similar size, padded to one length with rows of mass zero."""

    classes: Tensor  # (k,)
    rows: Tensor  # (k, length) indices into the measure
    mass: Tensor  # (k, length), summing to 1 in each class


class _SolvedPairs(NamedTuple):
    """Bounds on some pairs of classes, and the entries of their plans."""

    classes: tuple[Tensor, Tensor]
    bounds: Tensor  # (3, pairs) lower, upper, and whether they are closed
    keys: Tensor  # row * m + column, in the two measures
    mass: Tensor


def compute_empirical_table(
    a: Measure, b: Measure, p: int, rtol: float, context: ExecutionContext
) -> LabelTable:
    shape = len(a.classes), len(b.classes)
    needs_grad = torch.is_grad_enabled() and (a.features.requires_grad or b.features.requires_grad)
    # Each rank needs every plan for its gradient.
    ranks = context.without_ranks().ranks if needs_grad else context.ranks
    pair_numbers = torch.arange(math.prod(shape), device=context.device).view(shape)
    pair_mask = pair_numbers % ranks.size == ranks.rank
    pair_mask = pair_mask.triu(1) if b is a else pair_mask
    keys, masses = [], []

    @torch.no_grad()
    def solve_local_pairs() -> Tensor:
        bounds = a.mass.new_zeros(3, *shape)
        counter = progress.ProgressCounter("Transport between classes", int(pair_mask.sum()))
        for solved in _solve_pairs(a, b, pair_mask, p, Certified(rtol), context.without_ranks()):
            bounds[:, solved.classes[0], solved.classes[1]] = solved.bounds
            if needs_grad:
                keys.append(solved.keys)
                masses.append(solved.mass)
            counter.add(len(solved.classes[0]))
        return torch.cat([bounds[:2], (pair_mask.double() - bounds[2])[None]]).cpu()

    lower, upper, is_open = torch.stack(ranks.gather(solve_local_pairs)).sum(0).to(context.device)
    if open_count := int(is_open.sum()):
        message = f"{open_count} class distances are not within rtol={rtol:g}"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    values = upper
    if keys:
        sorted_keys, order = torch.cat(keys).sort()
        pairs, mass = Pattern.from_keys(sorted_keys, (len(a), len(b))), torch.cat(masses)[order]

        def weight_plans(grad: Tensor) -> tuple[float, Coupling, Coupling]:
            weights = grad[a.class_index[pairs.rows], b.class_index[pairs.columns]]
            plan = SparseCoupling(pairs, mass * weights)
            return 1.0, plan, plan

        values = attach_plan_gradient(upper, (a, b), None, p, context, weight_plans)
    return LabelTable(*(part + part.T if b is a else part for part in (values, lower, upper)))


def _solve_pairs(
    a: Measure, b: Measure, pair_mask: Tensor, p: int, solver: Certified, context: ExecutionContext
) -> Iterator[_SolvedPairs]:
    """Solve small classes in batches. Then solve singly each pair whose bounds are not closed."""
    remaining = pair_mask.clone()
    batch_pairs = [
        (left, right)
        for left, right in itertools.product(_batch_classes(a), _batch_classes(b))
        if left.rows.shape[1] * right.rows.shape[1] <= stored_simplex.MAX_DENSE_SIMPLEX_PAIRS
    ]
    if batch_pairs and not requires_backend(context):
        cost = StreamedCost(*center_measures(a, b, context), p, context)
        for left, right in batch_pairs:
            if (mask := pair_mask[left.classes[:, None], right.classes]).any():
                solved = _solve_batch(cost, left, right, mask, solver)
                remaining[solved.classes] = False
                yield solved

    @functools.cache
    def extract_class(measure: Measure, index: int) -> tuple[Tensor, Measure]:
        rows = (measure.class_index == index).nonzero()[:, 0]
        return rows, measure.extract(rows)

    for pair in remaining.nonzero():
        (rows, x), (columns, y) = map(extract_class, (a, b), pair.tolist())
        measures = center_measures(x, y, context)
        with progress.use_listener(None):
            bounds, is_closed = solver.compute_bounds(StreamedCost(*measures, p, context))
        plan = bounds.plan.to_sparse()
        keys = rows[plan.pairs.rows] * len(b) + columns[plan.pairs.columns]
        values = a.mass.new_tensor([[bounds.lower], [bounds.upper], [float(is_closed)]])
        yield _SolvedPairs((pair[:1], pair[1:]), values, keys, plan.mass)


def _solve_batch(
    cost: StreamedCost, left: _ClassBatch, right: _ClassBatch, mask: Tensor, solver: Certified
) -> _SolvedPairs:
    """Solve the pairs in ``mask``, and return those whose bounds are closed."""
    measures = cost.left.select(left.rows.flatten()), cost.right.select(right.rows.flatten())
    matrix = cost.with_measures(*measures).compute_matrix()
    i, j = mask.nonzero(as_tuple=True)
    matrices = matrix.view(*left.rows.shape, *right.rows.shape).transpose(1, 2)[i, j]
    stored = StoredCost(matrices, left.mass[i], right.mass[j], cost.relative_error)
    bounds, closed_flags = solver.compute_bounds(stored)
    parts = [torch.from_numpy(part) for part in (bounds.lower, bounds.upper, closed_flags)]
    values = torch.stack([part.to(matrix) for part in parts])
    is_closed, plan = values[2] > 0, bounds.plan.to_sparse()
    problems = plan.pairs.rows // left.rows.shape[1]
    rows = left.rows[i].flatten()[plan.pairs.rows]
    keys = rows * cost.shape[1] + right.rows[j[problems], plan.pairs.columns]
    index = left.classes[i[is_closed]], right.classes[j[is_closed]]
    is_kept = is_closed[problems]
    return _SolvedPairs(index, values[:, is_closed], keys[is_kept], plan.mass[is_kept])


def _batch_classes(measure: Measure) -> Iterator[_ClassBatch]:
    """Yield batches of small classes, such that any two batches form a stored cost matrix."""
    max_row_count = math.isqrt(stored_simplex.MAX_STORED_PAIRS)
    sizes = measure.class_sizes.tolist()
    batches: list[list[int]] = []
    max_size = 0.0
    for index, size in sorted(enumerate(sizes), key=lambda item: item[1]):
        if size > max_row_count:
            break
        if size > max_size or (len(batches[-1]) + 1) * size > max_row_count:
            batches.append([])
            max_size = max(_MAX_PADDING_RATIO * size, _FREE_PADDING_SIZE)
        batches[-1].append(index)
    for classes, rows, mass in measure.pad_classes((each, sizes[each[-1]]) for each in batches):
        yield _ClassBatch(classes, rows, mass / sum_accurately(mass)[:, None])
