"""Random problems against the exact reference: `python -m benchmarks.soak --count 2000`."""

import argparse
import contextlib
import sys
import time
import warnings
from unittest import mock

import numpy as np

import otdist
from benchmarks import reference
from benchmarks.problems import random_problem
from otdist._transport import duplicates, exact, simplex, stored_simplex
from otdist._transport.sparse import search


def solve(a, b, p, method, **options):
    a, b = otdist.Embeddings(*a), otdist.Embeddings(*b)
    if method is None:
        return otdist.wasserstein(a, b, p=p, **options)
    return otdist.otdd(a, b, p=p, label_distance=method, **options)


@contextlib.contextmanager
def force_route(route):
    """Send small problems along the route of large ones: "searched" on a CPU, "device" on a GPU."""
    with contextlib.ExitStack() as stack:
        if route != "default":
            stack.enter_context(mock.patch.object(exact, "MAX_STORED_PAIRS", 0))
        if route == "searched":
            stack.enter_context(mock.patch.object(duplicates, "MAX_MERGED_PAIRS", 0))
        if route == "device":
            stack.enter_context(mock.patch.object(search, "SIMPLEX_DEVICES", ()))
            stack.enter_context(mock.patch.object(stored_simplex, "MAX_STORED_PAIRS", 10_000))
        yield


def check(seed, largest, entropic=False, device="cpu"):
    """The problem's description, its time, and what is wrong with the answer, if anything."""
    a, b, options, description = random_problem(seed, largest)
    cost = reference.cost_matrix(a, b, **options)
    masses = reference.clean(a).w, reference.clean(b).w
    mean = masses[0] @ cost @ masses[1]
    low, high = reference.transport_bounds(cost, *masses)
    solver = otdist.Certified()
    if entropic:
        ratio = 10.0 ** (seed % 10 - 6)
        description += f", epsilon {ratio:g} of the mean"
        solver = otdist.Sinkhorn(ratio * (mean or 1), debias=False)
        low, high = reference.entropic_bounds(cost, *masses, solver.epsilon)
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", otdist.ConvergenceWarning)
        result = solve(a, b, **options, solver=solver, device=device)
    seconds = time.perf_counter() - start
    slack = 1e-13 * mean + (1e-7 if entropic else 1e-11) * high  # The reference's own rounding.
    if not entropic and options["method"] is None and high < 1e-9 * mean:
        # That rounding would hide any error, so solve again without the most expensive pairs.
        capped = np.minimum(cost, 1e6 * result.upper)
        low, slack = reference.transport_bounds(capped, *masses)[0], 1e-7 * result.upper
        high = np.inf if capped.max() == 0 else reference.transport_bounds(capped, *masses)[1]
    if not (result.lower <= high + slack and low - slack <= result.upper):
        return description, seconds, f"false bounds {result} around {low}, {high}"
    return description, seconds, None if result.converged else f"open bounds {result}, mean {mean}"


def run_soak(seeds, largest, entropic, route, device):
    """Return the number of failures, and of problems on which the sparse simplex ran."""
    failure_count, simplex_count, times = 0, 0, []
    for seed in seeds:
        spy = mock.patch.object(simplex, "solve_subproblem", wraps=simplex.solve_subproblem)
        with force_route(route), spy as solve_subproblem:
            description, seconds, fault = check(seed, largest, entropic, device)
        simplex_count += solve_subproblem.called
        if route == "device" and solve_subproblem.called:
            print(f"{description} ({seconds:.1f} s)\n    fell back to the simplex", flush=True)
        times.append((seconds, description))
        if fault:
            failure_count += 1
            print(f"{description} ({seconds:.1f} s)\n    {fault}", flush=True)
    for seconds, description in sorted(times)[-5:]:
        print(f"{seconds:.2f} s, {description}")
    print(
        f"{failure_count} of {len(seeds)} failed; {simplex_count} used the sparse simplex; "
        f"{sum(seconds for seconds, _ in times):.1f} s in the solver"
    )
    return failure_count, simplex_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--largest", type=int, default=1500, help="most rows per dataset")
    parser.add_argument("--entropic", action="store_true", help="test Sinkhorn, not Certified")
    parser.add_argument(
        "--route",
        choices=["default", "searched", "device"],
        default="default",
        help="take the route of large problems on a CPU (searched) or on a GPU (device)",
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    return bool(run_soak(seeds, args.largest, args.entropic, args.route, args.device)[0])


if __name__ == "__main__":
    sys.exit(main())
