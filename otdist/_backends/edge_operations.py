"""Operations over a list of edges: tensor operations on any device, or fused Triton kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from otdist._backends.base import BackendUnavailableError
from otdist._backends.dispatch import mark_unavailable, should_use_triton
from otdist._backends.triton_backend import is_interpreted, launch_kernel
from otdist._numerics.precision import TINY
from otdist._runtime.context import ExecutionContext

#: Pairs and coordinates in one block of ``compute_squared_distances``: for short and long rows.
DISTANCE_BLOCKS = (128, 8), (8, 128)
_MAX_SHORT_DIM = 32
#: The options of ``run_pdhg``. One such program fits a multiprocessor of any supported GPU.
PDHG_OPTIONS = {"BLOCK": 1024, "num_warps": 32}

# The interpreter's time depends on the number of blocks, and hardly on their size.
_INTERPRETER_BLOCK_SIZE = 1 << 18
# Keeps one launch near 0.1 s, below the timeout of a GPU that also drives a display.
_MAX_EDGE_UPDATES_PER_LAUNCH = 1 << 32


class FlowProblem(NamedTuple):
    """Transport on a graph whose nodes are the rows followed by the columns, with PDHG's steps.

    The objective is the sum of ``costs * x + epsilon * x * (log(x) - 1)`` over the flows ``x``.
    """

    sources: Tensor  # (edges,) int32
    targets: Tensor  # (edges,) int32
    costs: Tensor  # (edges,)
    primal_steps: Tensor  # (edges,)
    mass: Tensor  # (nodes,)
    dual_steps: Tensor  # (nodes,)
    dual_limits: Tensor  # (nodes,) the largest magnitude of each dual variable
    epsilon: float


def compute_wright_omega(z: Tensor) -> Tensor:
    """Solve ``omega + log(omega) = z`` to a relative error of 1e-4, by two Newton steps."""
    z = z.clamp_min(-600)
    omega = torch.nn.functional.softplus(z)
    for _ in range(2):
        omega = omega * (1 + z - omega.log()) / (1 + omega)
    return omega


def run_halpern_iterations(
    problem: FlowProblem, flow: Tensor, iteration_count: int, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """Run reflected Halpern PDHG from ``flow`` and a dual of zero, which are also its anchor.

    The last iteration is a plain PDHG step, so the returned flow is non-negative.
    """
    if should_use_triton(context):
        try:
            return _run_fused_iterations(problem, flow, iteration_count)
        except BackendUnavailableError as error:
            mark_unavailable("triton", error)
    return _run_tensor_iterations(problem, flow, iteration_count)


def _run_tensor_iterations(
    problem: FlowProblem, flow_anchor: Tensor, iteration_count: int
) -> tuple[Tensor, Tensor]:
    sources, targets = problem.sources.long(), problem.targets.long()
    lower_limits = -problem.dual_limits
    scales = (problem.primal_steps * problem.epsilon).clamp_min_(TINY)
    log_scales = scales.log()
    flow, dual = flow_anchor.clone(), torch.zeros_like(problem.mass)
    new_flow = torch.empty_like(flow)
    for iteration in range(iteration_count):
        potentials = dual.index_select(0, problem.sources).add_(
            dual.index_select(0, problem.targets)
        )
        torch.addcmul(flow, problem.primal_steps, potentials.sub_(problem.costs), out=new_flow)
        if problem.epsilon:
            new_flow = compute_wright_omega(new_flow.div_(scales).sub_(log_scales)).mul_(scales)
        else:
            new_flow.clamp_min_(0)
        excess = problem.mass.neg().scatter_add_(0, sources, flow.lerp_(new_flow, 2))
        new_dual = dual.addcmul(problem.dual_steps, excess.scatter_add_(0, targets, flow), value=-1)
        new_dual.clamp_(lower_limits, problem.dual_limits)
        flow.lerp_(flow_anchor, 1 / (iteration + 2))
        dual.lerp_(new_dual, 2).mul_(1 - 1 / (iteration + 2))
    return new_flow, new_dual


def _run_fused_iterations(
    problem: FlowProblem, flow_anchor: Tensor, iteration_count: int
) -> tuple[Tensor, Tensor]:
    flow, dual, device = flow_anchor.clone(), torch.zeros_like(problem.mass), flow_anchor.device
    options: dict[str, Any]
    if is_interpreted():
        block_size = min(1 << len(flow).bit_length(), _INTERPRETER_BLOCK_SIZE)
        program_count, options = 1, {"BLOCK": block_size}
    else:
        multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count
        program_count = min(multiprocessor_count, len(flow) // PDHG_OPTIONS["BLOCK"] + 1)
        options = {**PDHG_OPTIONS, "launch_cooperative_grid": True}
    launch_length = max(_MAX_EDGE_UPDATES_PER_LAUNCH // len(flow), 1)
    for first_iteration in range(0, iteration_count, launch_length):
        launch_kernel(
            "triton_edge_kernels.run_pdhg",
            program_count,
            device,
            *(problem.sources, problem.targets, problem.costs),
            *(problem.primal_steps, flow_anchor, flow),
            *(problem.mass, problem.dual_steps, problem.dual_limits, dual, torch.zeros_like(dual)),
            *(dual.new_full((1,), problem.epsilon), problem.sources.new_zeros(1)),
            *(len(flow), len(dual)),
            *(first_iteration, min(first_iteration + launch_length, iteration_count)),
            iteration_count,
            ENTROPIC=problem.epsilon > 0,
            **options,
        )
    return flow, dual


def compute_squared_distances(
    x: Tensor, y: Tensor, rows: Tensor, columns: Tensor, context: ExecutionContext
) -> Tensor:
    """Return ``|x[rows] - y[columns]|²`` in float64, from differences."""
    output, dim = rows.new_empty(len(rows), dtype=torch.float64), x.shape[1]
    if len(rows) and should_use_triton(context):
        pair_count, step = DISTANCE_BLOCKS[dim > _MAX_SHORT_DIM]
        if is_interpreted():
            pair_count = min(1 << len(rows).bit_length(), _INTERPRETER_BLOCK_SIZE // step)
        try:
            launch_kernel(
                "triton_edge_kernels.compute_squared_distances",
                -(-len(rows) // pair_count),
                x.device,
                *(x, x.stride(), y, y.stride(), rows.contiguous(), columns.contiguous()),
                *(output, len(rows), dim),
                PAIRS=pair_count,
                STEP=step,
            )
            return output
        except BackendUnavailableError as error:
            mark_unavailable("triton", error)
    for chunk in context.split_chunks(len(rows), 32 * dim):
        differences = x.index_select(0, rows[chunk]).double()
        other = y.index_select(0, columns[chunk])
        differences -= other.double() if other.dtype == torch.bool else other
        torch.sum(differences.square_(), 1, out=output[chunk])
    return output
