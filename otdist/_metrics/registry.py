"""The metrics that the analyses and commands accept by name.

To add one, add an entry to ``METRICS``, and a ``TypedDict`` if it has options. The command line
builds its help from this module, so importing it must not import torch.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

if TYPE_CHECKING:
    from otdist._metrics.inputs import PreparedInput
    from otdist._transport.solver import Solver

#: Options of the whole call, which a metric receives if its function has such a parameter.
SHARED_OPTIONS = "device", "seed", "group"


# Each ``Annotated[type, help]`` field is also a command-line option. Defaults are the function's.
class WassersteinOptions(TypedDict, total=False):
    p: Annotated[int, "The exponent of the transport cost: 2 (default) or 1."]
    solver: "Solver"
    backend: Annotated[str, "auto (default), torch, triton or keops."]


class OTDDOptions(WassersteinOptions, total=False):
    label_distance: Annotated[str, "gaussian (default), diagonal, means or empirical."]
    label_weight: Annotated[float, "The weight of the label term. Default: 1."]
    correction: Annotated[int, "Class covariances divide by n minus this: 0 (default) or 1."]
    pseudo_labels: Annotated[int | None, "Give an unlabeled dataset this many k-means classes."]


class MMDOptions(TypedDict, total=False):
    kernel: Annotated[str, "gaussian (default) or cubic."]
    bandwidth: Annotated[float | None, "Of the Gaussian kernel. Default: the median distance."]


class KLOptions(TypedDict, total=False):
    shrinkage: Annotated[float, "The weight of the identity in each covariance. Default: 0.01."]


class MetricOptions(OTDDOptions, MMDOptions, KLOptions):
    """The options of all metrics, for type checkers."""


@dataclass(frozen=True)
class Metric:
    """A registry entry.

    Attributes:
        function: ``function(a, b, **options)``, or its ``"module:name"`` to import on first use.
            It takes two ``PreparedInput`` and returns a number, a 0-d tensor or a ``Result``.
        description: One line for ``--help``.
        requires: ``"statistics"`` if a mean and covariance are enough, ``"rows"``, or ``"labels"``
            for rows with labels.
        options: A ``TypedDict`` of the function's options, other than ``SHARED_OPTIONS``.
        note: Shown with the value, after formatting with the options.
    """

    name: str
    function: Callable[..., Any] | str
    description: str
    requires: Literal["statistics", "rows", "labels"]
    options: type | None = None
    is_symmetric: bool = True
    note: str | None = None
    aliases: tuple[str, ...] = ()

    @property
    def option_types(self) -> dict[str, Any]:
        return {} if self.options is None else self.options.__annotations__

    def load_function(self) -> Callable[..., Any]:
        return self.function if callable(self.function) else pkgutil.resolve_name(self.function)


METRICS = [
    Metric(
        "frechet",
        "otdist._metrics.frechet:frechet_distance",
        "The Fréchet distance between fitted Gaussians.",
        requires="statistics",
    ),
    Metric(
        "otdd",
        "otdist._metrics.otdd:otdd",
        "The optimal transport cost of features and labels.",
        requires="labels",
        options=OTDDOptions,
    ),
    Metric(
        "wasserstein",
        "otdist._metrics.otdd:wasserstein",
        "The optimal transport cost of features.",
        requires="rows",
        options=WassersteinOptions,
    ),
    Metric(
        "mmd",
        "otdist._metrics.mmd:mmd",
        "The unbiased squared maximum mean discrepancy.",
        requires="rows",
        options=MMDOptions,
    ),
    Metric(
        "kl",
        "otdist._metrics.kl:kl_divergence",
        "The Kullback-Leibler divergence between fitted Gaussians.",
        requires="statistics",
        options=KLOptions,
        is_symmetric=False,
        note="of A from B, with covariances shrunk by {shrinkage:g}.",
        aliases=("kl_divergence",),
    ),
]


def get_metric(name: str) -> Metric:
    for metric in METRICS:
        if name == metric.name or name in metric.aliases:
            return metric
    choices = ", ".join(repr(metric.name) for metric in METRICS)
    raise ValueError(f"metric must be one of {choices}, not {name!r}")


def find_metrics_with_option(option: str) -> list[str]:
    return [metric.name for metric in METRICS if option in metric.option_types]


class BoundMetric:
    """A metric with those of a call's ``options`` that apply to it."""

    def __init__(self, entry: Metric, options: Mapping[str, Any]) -> None:
        self.entry, self.name, self._function = entry, entry.name, entry.load_function()
        self._parameters = inspect.signature(self._function).parameters
        accepted = {*entry.option_types, *(self._parameters.keys() & SHARED_OPTIONS)}
        self.options = {name: value for name, value in options.items() if name in accepted}
        self._group = self.options.pop("group", None)

    @property
    def settings(self) -> dict[str, Any]:
        """The value of each of the metric's own options, including those left at the default."""
        return {
            name: self.options.get(name, self._parameters[name].default)
            for name in self.entry.option_types
        }

    def compute(self, a: "PreparedInput", b: "PreparedInput", *, collective: bool = False) -> Any:
        """Return the function's result. With ``collective``, every rank must make this call."""
        group = {"group": self._group} if collective and self._group is not None else {}
        return self._function(a, b, **self.options, **group)

    def compute_value(self, a: "PreparedInput", b: "PreparedInput") -> float:
        return as_float(self.compute(a, b))


def bind_metrics(names: Sequence[str], options: Mapping[str, Any]) -> list[BoundMetric]:
    """Give each named metric its options, and reject an option that applies to none of them."""
    metrics = [BoundMetric(entry, options) for entry in dict.fromkeys(map(get_metric, names))]
    accepted = {name for metric in metrics for name in metric.entry.option_types}
    if unused := options.keys() - accepted - set(SHARED_OPTIONS):
        option, chosen = min(unused), ", ".join(metric.name for metric in metrics)
        subject = f"the metric {chosen} has" if len(metrics) == 1 else f"the metrics {chosen} have"
        others = " and ".join(find_metrics_with_option(option))
        raise ValueError(f"{subject} no option {option!r}{others and f'; it applies to {others}'}")
    return metrics


def as_float(result: Any) -> float:
    """Return the value of whatever a metric's function returned."""
    return float(result.detach() if hasattr(result, "detach") else result)
