"""A cost whose rows are split over ranks.

Only rank 0 runs the solver, so rounding that differs between devices cannot make ranks diverge. It
broadcasts each dense reduction as a request, and every rank runs that on its own rows.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otdist._backends.base import Candidates
from otdist._numerics.sparse import Pattern
from otdist._runtime.distributed import RankFailure
from otdist._runtime.errors import RankError
from otdist._transport.costs.base import Scalars
from otdist._transport.costs.couplings import Coupling, GibbsCoupling, SparseCoupling
from otdist._transport.costs.streamed import StreamedCost
from otdist._transport.solver import Solution, Solver


class _RowVector(NamedTuple):
    """An argument of which each rank takes the entries for its own rows."""

    values: Tensor


class _Request(NamedTuple):
    cost_index: int
    method: str
    arguments: list[Any]


def solve_sharded(solver: Solver, costs: Sequence[StreamedCost]) -> Solution:
    """Return the same solution on every rank, and set the first cost's ``backend_name``."""
    ranks = costs[0].context.ranks
    if ranks.size == 1:
        return solver.solve(costs[0], costs[1:])
    shards = [_CostShard(cost) for cost in costs]

    def serve(request: _Request) -> list[Any]:
        return ranks.gather(lambda: shards[request.cost_index].run(request))

    if ranks.rank == 0:
        sharded = [
            ShardedCost(cost, index, lambda request: serve(ranks.broadcast(request)))
            for index, cost in enumerate(costs)
        ]
        try:
            solution = solver.solve(sharded[0], sharded[1:])
        except Exception as error:
            with contextlib.suppress(RankError):
                ranks.broadcast(RankFailure.from_error(0, error))
            raise
        message = ranks.broadcast((_move_solution(solution, None), sharded[0].backend_name))
    else:
        while isinstance(message := ranks.broadcast(), _Request):
            with contextlib.suppress(Exception):  # Rank 0 receives the error, and broadcasts it.
                serve(message)
        if isinstance(message, RankFailure):
            raise message.to_error()
    solution, costs[0].backend_name = message
    return _move_solution(solution, costs)


def _move_solution(solution: Solution, costs: Sequence[StreamedCost] | None) -> Solution:
    """Attach the plans to ``costs`` on their device, or detach them and move them to the host."""
    device = costs[0].a.device if costs else torch.device("cpu")

    def move(plan: Coupling, index: int) -> Coupling:
        if isinstance(plan, GibbsCoupling):
            cost: Any = costs and costs[index]
            return GibbsCoupling(cost, plan.f.to(device), plan.g.to(device), plan.epsilon)
        sparse = plan.to_sparse()
        pairs, mass = sparse.pairs, sparse.mass
        return SparseCoupling(
            Pattern.from_keys(pairs.keys.to(device), pairs.shape), mass.to(device)
        )

    return replace(
        solution,
        plans=[move(plan, index) for index, plan in enumerate(solution.plans)],
        potentials=(solution.potentials[0].to(device), solution.potentials[1].to(device)),
        reverse_plan=solution.reverse_plan and move(solution.reverse_plan, 0),
    )


class _CostShard:
    """One rank's rows of a cost, which may be none. Arguments and results are on the host."""

    def __init__(self, cost: StreamedCost) -> None:
        self._rows, self._device = cost.context.ranks.get_shard(cost.shape[0]), cost.a.device
        self._cost = None
        if self._rows.stop > self._rows.start:
            self._cost = cost.with_measures(cost.left.select(self._rows), cost.right)

    def run(self, request: _Request) -> Any:
        if self._cost is None:
            return None
        result = getattr(self._cost, request.method)(*map(self._localize, request.arguments))
        if request.method == "release":
            return self._cost.backend_name
        if request.method == "screen":
            return [
                (bound.cpu(), indices.cpu() + transpose * self._rows.start, bounds.cpu())
                for (bound, indices, bounds), transpose in zip(
                    result, request.arguments[3], strict=True
                )
            ]
        return result.cpu() if isinstance(result, Tensor) else result

    def _localize(self, argument: Any) -> Any:
        if isinstance(argument, _RowVector):
            argument = argument.values[self._rows]
        return argument.to(self._device) if isinstance(argument, Tensor) else argument


class ShardedCost(StreamedCost):
    """Rank 0's view. It concatenates results along rows, and reduces results along columns.

    Args:
        send: Runs a request on every rank, and returns the results in order of rank.
    """

    def __init__(
        self, cost: StreamedCost, cost_index: int, send: Callable[[_Request], list[Any]]
    ) -> None:
        super().__init__(cost.left, cost.right, cost.p, cost.context, cost.table, cost.table_error)
        self._cost_index, self._send = cost_index, send

    def increase_precision(self) -> bool:
        return any(self._call("increase_precision"))

    def require_precision(self, dtype: torch.dtype) -> None:
        self._call("require_precision", dtype)

    def switch_to_stored_kernel(self) -> bool:
        return any(self._call("switch_to_stored_kernel"))

    def release(self) -> None:
        self.backend_name = self._call("release")[0]

    def estimate_entropic_error(self, epsilon: float, value: Scalars = 0.0) -> Scalars:
        return max(self._call("estimate_entropic_error", epsilon, value))

    def screen(
        self,
        f: Tensor,
        g: Tensor,
        k: int,
        transposes: tuple[bool, ...],
        jitter: float = 0.0,
        seed: int = 0,
    ) -> list[Candidates]:
        by_rank = self._call("screen", _RowVector(f.cpu()), g, k, transposes, jitter, seed)
        results = []
        for transpose, shards in zip(transposes, zip(*by_rank, strict=True), strict=True):
            excluded, indices, bounds = zip(*shards, strict=True)
            bound = torch.stack(excluded).amin(0) if transpose else torch.cat(excluded)
            parts = bound, torch.cat(indices, int(transpose)), torch.cat(bounds, int(transpose))
            results.append(Candidates(*(part.to(self.a.device) for part in parts)).keep_smallest(k))
        return results

    def softmin(self, g: Tensor, epsilon: float, transpose: bool = False) -> Tensor:
        parts = self._call("softmin", _shard_if(transpose, g), epsilon, transpose)
        if not transpose:
            return torch.cat(parts).to(self.a.device)
        return -epsilon * (torch.stack(parts).to(self.a.device) / -epsilon).logsumexp(0)

    def apply_kernel(
        self,
        f: Tensor,
        g: Tensor,
        epsilon: float,
        matrix: Tensor,
        transpose: bool,
        divide_by_distance: bool,
    ) -> Tensor:
        potentials = _shard_if(not transpose, f), _shard_if(transpose, g)
        options = _shard_if(transpose, matrix), transpose, divide_by_distance
        return self._combine(self._call("apply_kernel", *potentials, epsilon, *options), transpose)

    def _store_kernel(self, f: Tensor, g: Tensor, epsilon: float) -> bool:
        return all(self._call("_store_kernel", _RowVector(f.cpu()), g, epsilon))

    def _multiply_stored_kernel(self, v: Tensor, transpose: bool) -> Tensor:
        parts = self._call("_multiply_stored_kernel", _shard_if(transpose, v), transpose)
        return self._combine(parts, transpose)

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        on_host = [each.cpu() if isinstance(each, Tensor) else each for each in arguments]
        results = self._send(_Request(self._cost_index, method, on_host))
        return [result for result in results if result is not None]

    def _combine(self, parts: list[Tensor], transpose: bool) -> Tensor:
        return (torch.stack(parts).sum(0) if transpose else torch.cat(parts)).to(self.a.device)


def _shard_if(is_by_row: bool, values: Tensor) -> Tensor | _RowVector:
    return _RowVector(values.cpu()) if is_by_row else values
