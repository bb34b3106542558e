"""Sinkhorn's iteration on any kernel, and the loop that runs it to a duality gap."""

import math

import numpy as np
import torch
from torch import Tensor

from otdist._numerics.error_bounds import ENTROPIC_MARGINAL_ERROR
from otdist._transport.costs.base import Cost, Kernel, Scalars, to_scalars
from otdist._transport.solver import Bounds, Tolerance

# Scalings stay within this factor of 1, so that a float32 kernel's clamped entries carry no mass.
_MAX_SCALING = 1e6
# Beyond the first logarithm, the scalings are absorbed into a new kernel. Beyond the second they
# were probably clamped, so a step in the log domain follows, which has no limit on its size.
_MAX_LOG_SCALING, _CLAMPED_LOG_SCALING = 7, 13
# Runs up to this length are not over-relaxed, and this fraction of a longer one's last steps.
_MIN_STEP_COUNT = 4
_UNRELAXED_FRACTION = 1 / 32
# Limits an over-relaxed step so that it cannot lower the dual objective.
_OVERSHOOT_LIMIT = 2.5
# Keeps the deficits positive, so that they can be normalized, in float32 too.
_MIN_DEFICIT = 1e-28
# A round is slow if it leaves more than this fraction of the gap.
_SLOW_GAP_RATIO = 0.7
# Rounding limits the solve if its allowance exceeds this fraction of the tolerance, and the gap is
# within the first multiple of the allowance, or within the second after a slow round.
_MAX_ERROR_FRACTION = 0.4
_ROUNDING_GAP_RATIO, _SLOW_ROUNDING_GAP_RATIO = 3, 20


def run_sinkhorn(
    kernel: Kernel, a: Tensor, b: Tensor, step_count: int, v: Tensor | None = None
) -> Tensor:
    """Return column scalings that bring the kernel nearer the marginals, without synchronizing.

    Longer runs are over-relaxed more, which reduces the steps for a slow mode to their square root
    (Thibault, Chizat, Dossal and Papadakis, 2017).

    Args:
        v: The scalings to start from. Ones by default.
    """
    relaxation = max(step_count - _MIN_STEP_COUNT, 0) / (step_count + _MIN_STEP_COUNT)
    last_relaxed_step = step_count - max(int(_UNRELAXED_FRACTION * step_count), 1)
    u = a
    for step in range(step_count):
        theta = relaxation if 0 < step < last_relaxed_step else 0.0
        u = a if v is None else _rescale(u, kernel.multiply(v), a, theta)
        v = _rescale(b if v is None else v, kernel.multiply_transposed(u), b, theta)
        v.clamp_(1 / _MAX_SCALING, _MAX_SCALING)
    return torch.ones_like(b) if v is None else v


def _rescale(scaling: Tensor, sums: Tensor, marginal: Tensor, theta: float) -> Tensor:
    if theta:
        excess = torch.mul(scaling, sums).div_(marginal).mul_(theta).add_(1 - theta)
        sums = excess.clamp_min_(1 / (1 + _OVERSHOOT_LIMIT * (1 - theta))).mul_(sums)
    return torch.div(marginal, sums, out=sums)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


class SinkhornLoop:
    """Alternates rounds of Sinkhorn steps with a check of the duality gap.

    Args:
        g: The column potentials to start from.
        is_symmetric: Whether the cost is that of a measure against itself, with a zero diagonal.
        first_step_count: The steps before the first check.

    Attributes:
        step_count: The steps taken by the last solve.
        has_stalled: Whether that solve ran out of steps.
    """

    max_step_count = 400

    def __init__(
        self,
        cost: Cost,
        epsilon: float,
        g: Tensor,
        *,
        is_symmetric: bool = False,
        first_step_count: int = 2,
    ) -> None:
        self.cost, self.epsilon, self.is_symmetric = cost, epsilon, is_symmetric
        self.step_count, self.has_stalled = 0, False
        self._first_step_count = first_step_count
        self._g = g
        self._kernel: Kernel | None = None  # of `_g`
        self._v: Tensor | None = None  # the column scalings of `_kernel`

    def solve(self, tolerance: Tolerance) -> Bounds:
        """Iterate until the gap is within ``tolerance``, rounding limits it, or the steps end."""
        self.step_count, self.has_stalled = 0, False
        round_length, previous_gap = self._first_step_count, math.inf
        while True:
            self.iterate(round_length)
            f, g, value, error, gaps = self._evaluate()
            targets = tolerance(value)
            if not (gaps > targets).any() or not np.isfinite(gaps).all():
                break
            worst = np.argmax(gaps - targets)
            gap, target, allowance = (
                each.flat[worst] for each in np.broadcast_arrays(gaps, targets, error)
            )
            is_slow = gap > _SLOW_GAP_RATIO * previous_gap
            gap_ratio = _SLOW_ROUNDING_GAP_RATIO if is_slow else _ROUNDING_GAP_RATIO
            if allowance > _MAX_ERROR_FRACTION * target and gap < gap_ratio * allowance:
                if self.cost.increase_precision():  # The potentials may be accurate already.
                    self.discard_kernel()
                    round_length, previous_gap = 0, math.inf
                    continue
                if gap < _ROUNDING_GAP_RATIO * allowance:
                    break
            if self.step_count >= self.max_step_count:
                self.has_stalled = True
                break
            # The round doubles unless one more at the same rate would nearly close the gap.
            is_far = gap**2 > 2 * target * previous_gap or self.step_count <= round_length
            if not self._accelerate() and (is_slow or is_far):
                round_length *= 2
            round_length, previous_gap = max(round_length, _MIN_STEP_COUNT), gap
        assert self._kernel is not None
        plan = self.cost.build_plan(self._kernel, f, g)
        self.discard_kernel()
        return Bounds(value - error, value - error + gaps, value, plan, (f, g))

    def iterate(self, step_count: int) -> None:
        """Take Sinkhorn steps. For a symmetric cost, each averages the two scalings."""
        cost, epsilon = self.cost, self.epsilon
        drift = 0.0 if self._v is None else float(self._v.log().abs().max())
        if drift > _MAX_LOG_SCALING:
            self.discard_kernel()
            if drift > _CLAMPED_LOG_SCALING and not self.is_symmetric:
                f = cost.compute_soft_transform(self._g, epsilon)
                self._g = cost.compute_soft_transform(f, epsilon, transpose=True)
        if self._kernel is None:
            cost.limit_entropic_error(epsilon, epsilon)
            self._kernel = cost.build_kernel(self._g, epsilon)
        kernel = self._kernel
        self.step_count += step_count
        if not self.is_symmetric:
            self._v = run_sinkhorn(kernel, cost.a, cost.b, step_count, self._v)
            return
        ratio = (kernel.f - kernel.g).div_(epsilon).exp_()
        v = ratio.sqrt().clamp_(1 / _MAX_SCALING, _MAX_SCALING) if self._v is None else self._v
        for _ in range(step_count):
            v = (v / kernel.multiply(v)).mul_(ratio).sqrt_().clamp_(1 / _MAX_SCALING, _MAX_SCALING)
        self._v = v

    def discard_kernel(self) -> None:
        """Absorb the scalings into the potentials."""
        if self._v is not None:
            self._g = self._g.add(self._v.log(), alpha=self.epsilon)
        self._kernel = self._v = None

    def _accelerate(self) -> bool:
        """Run between rounds. Return True if it took a step that makes longer rounds needless."""
        return False

    def _bound_repair_cost(self, a: Tensor, b: Tensor) -> Tensor:
        """Bound the cost plus ``epsilon`` times the mutual information of a coupling of a and b."""
        return self.cost.bound_product_cost(a, b)

    def _evaluate(self) -> tuple[Tensor, Tensor, Scalars, Scalars, Scalars]:
        """Return the potentials, their dual value, its rounding error, and the gap with errors."""
        assert self._kernel is not None and self._v is not None
        bound = self._bound_symmetric if self.is_symmetric else self._bound_general
        f, g, dual_value, gap = bound(self._kernel, self._v)
        value, gap = to_scalars(torch.stack([dual_value, gap.clamp_min_(0)]))
        error = self.cost.estimate_entropic_error(self.epsilon, value)
        return f, g, value, error, gap + 2 * error

    def _bound_general(self, kernel: Kernel, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the potentials, the dual value, and the gap to the plan rounded to its marginals.

        Rounding scales down the columns that exceed their marginals, and couples the deficits. By
        convexity, the result costs no more than the two parts separately.
        """
        a, b, epsilon = self.cost.a, self.cost.b, self.epsilon
        row_sums = kernel.multiply(v)
        f, g = kernel.f.sub(row_sums.log(), alpha=epsilon), kernel.g.add(v.log(), alpha=epsilon)
        column_sums = v * kernel.multiply_transposed(a / row_sums)
        scalings = (b / column_sums).clamp_max_(1)
        kept_fractions = kernel.multiply(v * scalings) / row_sums, column_sums / b
        deficits, totals, dual_terms = [], [], []
        for mass, potential, kept in zip((a, b), (f, g), kept_fractions, strict=True):
            fractions = (1 - ENTROPIC_MARGINAL_ERROR - kept).clamp_min_(_MIN_DEFICIT)
            totals.append(_sum(mass * fractions))
            deficits.append(mass * fractions.div_(totals[-1]))
            dual_terms.append(_sum(deficits[-1] * potential.sub(fractions.log_(), alpha=epsilon)))
        total = totals[0].maximum(totals[1]).clamp_max_(1)
        repair_gap = self._bound_repair_cost(*deficits) - dual_terms[0] - dual_terms[1]
        # The last term bounds -(1 - total) log(1 - total).
        entropy = _sum((column_sums * scalings).xlogy(scalings)) + total
        return f, g, _sum(a * f) + _sum(b * g), (total * repair_gap).add_(entropy, alpha=epsilon)

    def _bound_symmetric(self, kernel: Kernel, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the same for a symmetric cost.

        Rounding scales down rows and columns equally, so both have the same deficits. Those go on
        the diagonal, where they cost only entropy, however far apart the points are.
        """
        a, epsilon = self.cost.a, self.epsilon
        ratio = (kernel.g - kernel.f).div_(epsilon).exp_()
        row_sums = kernel.multiply(v).mul_(v).mul_(ratio)  # relative to `a`
        f, scaled = kernel.g.add(v.log(), alpha=epsilon), v / row_sums.clamp_min(1)
        deficits = (1 - kernel.multiply(scaled).mul_(scaled).mul_(ratio)).clamp_min_(0).mul_(a)
        excess = epsilon * (_sum(a * row_sums) - 1)
        gap = _sum(deficits * (epsilon * (1 - a.log()) - 2 * f)) + excess
        return f, f, 2 * _sum(a * f) - excess, gap
