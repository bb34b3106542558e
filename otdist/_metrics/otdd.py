"""The Optimal Transport Dataset Distance, and the Wasserstein cost that it extends."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from otdist._backends.dispatch import check_backend
from otdist._data.embeddings import Embeddings
from otdist._data.measure import Measure, center_measures
from otdist._data.sampling import assign_pseudo_labels, mask_to_subsample
from otdist._data.validation import check_between, check_choice
from otdist._gaussian.bures import LabelTable
from otdist._metrics import workload
from otdist._metrics.inputs import prepare_inputs
from otdist._metrics.label_distances import compute_label_table
from otdist._metrics.result import Result
from otdist._numerics.precision import disable_autocast
from otdist._runtime.context import ExecutionContext
from otdist._runtime.distributed import Ranks
from otdist._runtime.errors import ConvergenceWarning
from otdist._transport.costs.couplings import Coupling, GibbsCoupling
from otdist._transport.costs.sharded import solve_sharded
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.exact import Certified
from otdist._transport.gradient import attach_solution_gradient
from otdist._transport.solver import TERMS, Solution, Solver

_DEFAULT_SOLVER = Certified()


def otdd(
    a: Any,
    b: Any,
    *,
    label_distance: str = "gaussian",
    label_weight: float = 1.0,
    p: int = 2,
    correction: int = 0,
    pseudo_labels: int | None = None,
    solver: Solver = _DEFAULT_SOLVER,
    backend: str = "auto",
    device: torch.device | str | None = None,
    samples: int | None = None,
    seed: int = 0,
    group: Any = None,
) -> Result:
    """The Optimal Transport Dataset Distance (Alvarez-Melis and Fusi, 2020), to the power ``p``.

    It is the minimum mean cost of a coupling of the two sets, where moving ``(x, y)`` to
    ``(x', y')`` costs ``|x - x'|^p + label_weight * D(y, y')^p``.

    Args:
        a: Embeddings with labels.
        b: The same. Its labels need not match those of ``a``, in name or in number.
        label_distance: How ``D`` compares two classes; see :func:`label_distances`.
        label_weight: The weight of the label term, at least 0.
        p: 2 or 1.
        correction: Class covariances divide by ``n - correction``; 0 or 1.
        pseudo_labels: Give a dataset without labels this many k-means clusters as classes.
        solver: :class:`Certified`, :class:`Sinkhorn` or :class:`GeomLoss`.
        backend: ``"auto"``, ``"torch"``, ``"triton"`` or ``"keops"``.
        device: Where to compute. By default, where the tensors are, else CUDA if there is one.
        samples: Use at most this many rows per dataset, stratified by class. The bounds are then
            for the subsample, and the plan gives the other rows no mass.
        seed: For ``samples`` and ``pseudo_labels``.
        group: A ``torch.distributed`` process group to shard the work over. Each of its ranks
            makes this call with all rows of both datasets, and gets the same result.
    """
    check_between(label_weight, "label_weight", 0, torch.inf, closed=True)
    labels = _LabelOptions(label_distance, float(label_weight), correction, pseudo_labels)
    options = _TransportOptions(p, solver, backend, samples, seed, labels)
    return _compute_transport(a, b, options, device, Ranks(group))


def wasserstein(
    a: Any,
    b: Any,
    *,
    p: int = 2,
    solver: Solver = _DEFAULT_SOLVER,
    backend: str = "auto",
    device: torch.device | str | None = None,
    samples: int | None = None,
    seed: int = 0,
    group: Any = None,
) -> Result:
    """The minimum mean ``|x - x'|^p`` over couplings of two sets of rows. Labels are ignored.

    ``a`` and ``b`` are embeddings or ``(n, d)`` arrays. The options are those of :func:`otdd`.
    """
    options = _TransportOptions(p, solver, backend, samples, seed, None)
    return _compute_transport(a, b, options, device, Ranks(group))


@dataclass(frozen=True)
class _LabelOptions:
    method: str
    weight: float
    correction: int
    cluster_count: int | None


@dataclass(frozen=True)
class _TransportOptions:
    p: int
    solver: Solver
    backend: str
    samples: int | None
    seed: int
    labels: _LabelOptions | None

    def __post_init__(self) -> None:
        check_choice(self.p, "p", (2, 1))
        if not isinstance(self.solver, Solver):
            raise ValueError(
                f"solver must be Certified(), Sinkhorn(epsilon) or GeomLoss(blur), "
                f"not {self.solver!r}"
            )


def _compute_transport(
    a: Any, b: Any, options: _TransportOptions, device: torch.device | str | None, ranks: Ranks
) -> Result:
    measures, shape = ranks.run_on_all(lambda: _create_measures(a, b, options, device))
    workload.check_same_on_all_ranks(measures, options, ranks)
    context = ExecutionContext(measures[0].mass.device, options.backend, ranks)
    ranks.run_on_all(lambda: check_backend(context))
    has_gaussian_table = options.labels is not None and options.labels.method == "gaussian"
    workload.announce_duration(*measures, has_gaussian_table, context)
    with disable_autocast(context.device):
        result = context.retry_on_out_of_memory(lambda each: _solve(measures, shape, options, each))
    if result.converged is False:
        bounds = f"[{result.lower}, {result.upper}]"
        message = f"{options.solver} did not converge: the value lies in {bounds}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if options.samples is None:
        return result
    return replace(result, samples=(len(measures[0]), len(measures[1])), seed=options.seed)


def _create_measures(
    a: Any, b: Any, options: _TransportOptions, device: torch.device | str | None
) -> tuple[tuple[Measure, Measure], tuple[int, int]]:
    """Return the two measures, and the datasets' row counts, which include rows without mass."""

    def sample_and_label(data: Embeddings) -> Embeddings:
        if options.samples is not None:
            data = mask_to_subsample(data, options.samples, options.seed)
        if options.labels is not None and options.labels.cluster_count is not None:
            data = assign_pseudo_labels(data, options.labels.cluster_count, options.seed)
        return data

    a, b, device = prepare_inputs(a, b, device)
    left, right = (
        each.transform(name, sample_and_label).get_measure(
            name, device, use_labels=options.labels is not None
        )
        for name, each in (("a", a), ("b", b))
    )
    workload.check_transport_memory(left, right)
    return (left, right), (len(a.data), len(b.data))


def _solve(
    measures: tuple[Measure, Measure],
    shape: tuple[int, int],
    options: _TransportOptions,
    context: ExecutionContext,
) -> Result:
    """Compute the label tables, then the costs, the solution and its gradient."""
    terms = TERMS if options.solver.needs_self_costs else TERMS[:1]
    tables = [_compute_table(measures[i], measures[j], options, context) for i, j in terms]
    with torch.no_grad():
        centered = context.ranks.run_on_all(lambda: center_measures(*measures, context))
        costs = [
            _create_cost(centered[i], centered[j], table, options, context)
            for (i, j), table in zip(terms, tables, strict=True)
        ]
        solution = _detach_plans(solve_sharded(options.solver, costs), costs[0])
    weight = options.labels.weight if options.labels else 0.0
    weighted_tables = [None if table is None else weight * table.values for table in tables]
    value = attach_solution_gradient(solution, measures, weighted_tables, options.p, context)
    label_table = None if tables[0] is None else tables[0].values
    return Result.from_solution(
        solution, value, costs[0].backend_name, measures, shape, label_table, context
    )


def _compute_table(
    left: Measure, right: Measure, options: _TransportOptions, context: ExecutionContext
) -> LabelTable | None:
    if (labels := options.labels) is None:
        return None
    rtol = options.solver.table_rtol
    return compute_label_table(
        left, right, labels.method, options.p, labels.correction, rtol, context
    )


def _create_cost(
    left: Measure,
    right: Measure,
    table: LabelTable | None,
    options: _TransportOptions,
    context: ExecutionContext,
) -> StreamedCost:
    if table is None or options.labels is None:
        return StreamedCost(left, right, options.p, context)
    weight = options.labels.weight
    if not options.solver.bounds_table_error:
        return StreamedCost(left, right, options.p, context, weight * table.values)
    table_error = weight * (table.upper - table.lower)
    return StreamedCost(left, right, options.p, context, weight * table.lower, table_error)


def _detach_plans(solution: Solution, cost: StreamedCost) -> Solution:
    """Give implicit plans their own copy of the features, in place of the cost's float64 copy."""
    if not any(isinstance(plan, GibbsCoupling) for plan in solution.plans):
        return solution
    copies = {
        measure: replace(measure, features=measure.features.clone(), stored_points=None)
        for measure in (cost.left, cost.right)
    }

    def detach(plan: Coupling) -> Coupling:
        if not isinstance(plan, GibbsCoupling):
            return plan
        measures = copies[plan.cost.left], copies[plan.cost.right]
        return replace(plan, cost=plan.cost.copy(cost.context, measures))

    reverse_plan = solution.reverse_plan and detach(solution.reverse_plan)
    return replace(solution, plans=list(map(detach, solution.plans)), reverse_plan=reverse_plan)
