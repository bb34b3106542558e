"""Gradients of transport values, from the final plan alone (the envelope theorem)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from otdist._data.measure import Measure, center_measures
from otdist._numerics.precision import disable_autocast
from otdist._runtime.context import ExecutionContext
from otdist._transport.costs.couplings import Coupling
from otdist._transport.solver import TERMS, Solution

_Tensors = Sequence[Tensor | None]
#: Maps the output's gradient, which inputs need one, and the saved tensors to input gradients.
Backward = Callable[[Tensor, Sequence[bool], _Tensors], _Tensors]


def attach_backward(value: Tensor, inputs: _Tensors, saved: _Tensors, backward: Backward) -> Tensor:
    """Return ``value``, with an added gradient in ``inputs`` from ``backward``.

    Torch frees ``saved`` after the backward pass, and raises if one was changed in place before it.
    """
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _CustomBackward.apply(value, backward, saved, *inputs)
    return value


def attach_plan_gradient(
    value: Tensor,
    measures: tuple[Measure, Measure],
    table: Tensor | None,
    p: int,
    context: ExecutionContext,
    get_plans: Callable[[Tensor], tuple[Tensor | float, Coupling, Coupling]],
    *,
    is_symmetric: bool = False,
) -> Tensor:
    """Return ``value`` with the gradient of ``<P, C>`` in the features and the table.

    Args:
        get_plans: Maps the gradient of ``value`` to a factor, and ``P`` for the left and the right.
        is_symmetric: Whether both measures are one, and ``P`` is symmetric.
    """
    left, right = measures

    def compute_gradients(
        grad: Tensor, needs_grad: Sequence[bool], context: ExecutionContext
    ) -> list[Tensor | None]:
        factor, *plans = get_plans(grad)
        plans = [plan.with_context(context) for plan in plans]
        x, y = (measure.get_points() for measure in center_measures(left, right, context))
        gradients: list[Tensor | None] = [None] * 3
        if needs_grad[0]:
            multiplicity = 2 if is_symmetric else 1
            gradients[0] = plans[0].compute_gradient(x, y, p).mul_(multiplicity * factor)
        if needs_grad[1]:
            gradients[1] = plans[1].compute_gradient(y, x, p, transpose=True).mul_(factor)
        if needs_grad[2] and table is not None:
            classes = left.class_index, right.class_index
            gradients[2] = factor * plans[0].sum_by_class(*classes, table.detach())
        return gradients

    def backward(grad: Tensor, needs_grad: Sequence[bool], _: _Tensors) -> list[Tensor | None]:
        with disable_autocast(context.device):
            return context.without_ranks().retry_on_out_of_memory(
                lambda context: compute_gradients(grad, needs_grad, context)
            )

    inputs = left.features, None if is_symmetric else right.features, table
    return attach_backward(value, inputs, inputs, backward)


def attach_solution_gradient(
    solution: Solution,
    measures: tuple[Measure, Measure],
    tables: Sequence[Tensor | None],
    p: int,
    context: ExecutionContext,
) -> Tensor:
    """Return the value as a float64 tensor, given the label table of each of its terms."""
    value = measures[0].mass.new_full((), solution.value)
    for (i, j), table, plan in zip(TERMS, tables, solution.plans, strict=False):
        weight, reverse_plan = (-0.5, plan) if i == j else (1.0, solution.reverse_plan or plan)
        get_plans = partial(_weight_plans, weight, plan, reverse_plan)
        pair = measures[i], measures[j]
        value = attach_plan_gradient(value, pair, table, p, context, get_plans, is_symmetric=i == j)
    return value


def _weight_plans(
    weight: float, plan: Coupling, reverse_plan: Coupling, grad: Tensor
) -> tuple[Tensor, Coupling, Coupling]:
    return weight * grad, plan, reverse_plan


class _CustomBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, backward: Backward, saved: _Tensors, *inputs: Tensor | None
    ) -> Tensor:
        ctx.backward_function = backward
        ctx.save_for_backward(*saved)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.backward_function(grad, ctx.needs_input_grad[3:], ctx.saved_tensors)
        return grad, None, None, *gradients
