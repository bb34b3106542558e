"""Triton kernels over a list of edges, in float64."""

import triton
import triton.language as tl


@triton.jit
def _load_as_float64(pointers, mask):
    values = tl.load(pointers, mask, 0)
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit(do_not_specialize=["pair_count"])
def compute_squared_distances(
    x,
    x_strides,
    y,
    y_strides,
    rows,
    columns,
    output,
    pair_count,
    dim,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Write ``|x[rows] - y[columns]|²`` to ``output``, from differences of the stored values."""
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    is_pair = pairs < pair_count
    x_rows = x + tl.load(rows + pairs, is_pair, 0)[:, None] * x_strides[0]
    y_rows = y + tl.load(columns + pairs, is_pair, 0)[:, None] * y_strides[0]
    total = tl.zeros((PAIRS, STEP), tl.float64)
    for start in range(0, dim, STEP):
        coordinates = (start + tl.arange(0, STEP))[None, :].to(tl.int64)
        difference = _load_as_float64(x_rows + coordinates * x_strides[1], coordinates < dim)
        difference -= _load_as_float64(y_rows + coordinates * y_strides[1], coordinates < dim)
        total += difference * difference
    tl.store(output + pairs, tl.sum(total, 1), is_pair)


@triton.jit
def _wait_for_all_programs(counter, expected_count):
    """A barrier across the grid. A cooperative launch makes all programs resident at once."""
    tl.debug_barrier()
    arrived_count = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    while arrived_count < expected_count:
        arrived_count = tl.atomic_add(counter, 0, sem="acquire")
    tl.debug_barrier()


@triton.jit
def _compute_wright_omega(z):
    """The same as ``compute_wright_omega`` in ``edge_operations``."""
    z = tl.maximum(z, -600.0)
    decay = tl.exp(-tl.abs(z))
    omega = tl.maximum(z, 0.0) + tl.where(decay < 1e-8, decay, tl.log(1 + decay))
    for _ in tl.static_range(2):
        omega *= (1 + z - tl.log(omega)) / (1 + omega)
    return omega


@triton.jit(do_not_specialize=["edge_count", "node_count", "start", "stop", "iteration_count"])
def run_pdhg(
    sources,
    targets,
    costs,
    primal_steps,
    flow_anchor,
    flow,
    mass,
    dual_steps,
    dual_limits,
    dual,
    marginals,  # (node_count,) zeros
    epsilon_pointer,
    counter,  # one int32 zero
    edge_count,
    node_count,
    start,
    stop,
    iteration_count,
    ENTROPIC: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Run iterations ``start`` to ``stop`` of ``run_halpern_iterations`` in place."""
    offsets = tl.arange(0, BLOCK)
    program_count = tl.num_programs(0)
    edges_per_program = tl.cdiv(tl.cdiv(edge_count, program_count), 32) * 32
    nodes_per_program = tl.cdiv(tl.cdiv(node_count, program_count), 32) * 32
    first_edge = tl.program_id(0) * edges_per_program
    first_node = tl.program_id(0) * nodes_per_program
    edge_stop = tl.minimum(first_edge + edges_per_program, edge_count)
    node_stop = tl.minimum(first_node + nodes_per_program, node_count)
    epsilon = tl.load(epsilon_pointer)
    for iteration in range(start, stop):
        is_last = iteration == iteration_count - 1
        anchor_weight = 1 / tl.cast(iteration + 2, tl.float64)
        barrier_count = 2 * (iteration - start)
        for block_start in range(first_edge, edge_stop, BLOCK):
            edges = block_start + offsets
            mask = edges < edge_stop
            source, target = tl.load(sources + edges, mask, 0), tl.load(targets + edges, mask, 0)
            current, step = tl.load(flow + edges, mask, 0), tl.load(primal_steps + edges, mask, 1)
            anchor = tl.load(flow_anchor + edges, mask, 0)
            reduced_cost = tl.load(costs + edges, mask, 0)
            reduced_cost -= tl.load(dual + source, mask, 0) + tl.load(dual + target, mask, 0)
            shifted = current - step * reduced_cost
            if ENTROPIC:
                scale = tl.maximum(step * epsilon, 1e-300)
                updated = scale * _compute_wright_omega(shifted / scale - tl.log(scale))
            else:
                updated = tl.maximum(shifted, 0)
            reflected = 2 * updated - current
            has_flow = mask & (reflected != 0)
            tl.atomic_add(marginals + source, reflected, has_flow, sem="relaxed")
            tl.atomic_add(marginals + target, reflected, has_flow, sem="relaxed")
            averaged = reflected + (anchor - reflected) * anchor_weight
            tl.store(flow + edges, tl.where(is_last, updated, averaged), mask)
        _wait_for_all_programs(counter, (barrier_count + 1) * program_count)
        for block_start in range(first_node, node_stop, BLOCK):
            nodes = block_start + offsets
            mask = nodes < node_stop
            residual = tl.load(mass + nodes, mask, 0) - tl.load(marginals + nodes, mask, 0)
            current, limit = tl.load(dual + nodes, mask, 0), tl.load(dual_limits + nodes, mask, 0)
            updated = current + tl.load(dual_steps + nodes, mask, 0) * residual
            updated = tl.minimum(tl.maximum(updated, -limit), limit)
            averaged = (2 * updated - current) * (1 - anchor_weight)
            tl.store(dual + nodes, tl.where(is_last, updated, averaged), mask)
            tl.store(marginals + nodes, 0, mask)
        _wait_for_all_programs(counter, (barrier_count + 2) * program_count)
