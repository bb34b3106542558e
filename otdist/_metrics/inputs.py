"""The validation that every distance starts with, and the cache of what it fits to an input."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from otdist._data.embeddings import Embeddings, apply_label_rules, as_embeddings
from otdist._data.measure import Measure, get_or_compute
from otdist._data.validation import (
    check_exact_in_float64,
    check_same_encoder,
    find_inexact_row,
)
from otdist._embedding.alignment import align_columns
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.pipeline import Pipeline, check_comparable
from otdist._embedding.sources.tables.detection import is_data_frame
from otdist._gaussian.gaussian import Gaussian
from otdist._runtime.context import choose_device
from otdist._runtime.memory import check_free_memory


@dataclass(frozen=True, eq=False)
class PreparedInput:
    """A validated argument of a distance, with a cache of what has been fitted to it.

    Each distance creates one for each argument. A caller that uses a dataset repeatedly passes its
    own in place of the dataset, and must not change ``data`` afterwards.
    """

    data: Embeddings | Gaussian
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def get_embeddings(self, name: str) -> Embeddings:
        if isinstance(self.data, Gaussian):
            raise ValueError(
                f"{name} holds only a mean and covariance, but this distance needs rows"
            )
        return self.data

    def get_measure(self, name: str, device: torch.device, *, use_labels: bool) -> Measure:
        data = self.get_embeddings(name)
        if use_labels and data.classes is None:
            raise ValueError(
                f"{name} has no labels; pass Embeddings(features, labels), or use wasserstein"
            )

        def create_measure() -> Measure:
            if data.features.device != device:
                advice = "use fewer rows, or device='cpu'"
                check_free_memory(
                    data.features.nbytes, f"moving {name} to {device}", device, advice
                )
            return Measure.from_embeddings(data, device, use_labels=use_labels)

        return get_or_compute(self.cache, ("measure", device, use_labels), create_measure)

    def transform(self, name: str, function: Callable[[Embeddings], Embeddings]) -> "PreparedInput":
        """Return ``function`` of the rows, keeping the cache if it returns them unchanged."""
        data = function(self.get_embeddings(name))
        return self if data is self.data else PreparedInput(data)


def prepare_inputs(
    a: Any, b: Any, device: torch.device | str | None
) -> tuple[PreparedInput, PreparedInput, torch.device]:
    """Validate the two arguments of a distance, and choose its device."""
    if is_data_frame(a) or is_data_frame(b):
        a, b = _read_data_frames({"a": a, "b": b})
    a, b = _prepare_input(a, "a"), _prepare_input(b, "b")
    check_same_encoder(a.data.provenance, b.data.provenance, ("a", "b"))
    left, right = align_columns([a.data, b.data], "ab")
    a, b = (old if new is old.data else PreparedInput(new) for old, new in ((a, left), (b, right)))
    a, b = _shift_large_integers(a, b)
    return a, b, choose_device(device, a.data.input_device, b.data.input_device)


def prepare_measures(
    a: Any, b: Any, device: torch.device | str | None, *, use_labels: bool
) -> tuple[Measure, Measure]:
    """Validate the two arguments of a distance that needs rows."""
    a, b, device = prepare_inputs(a, b, device)
    return (
        a.get_measure("a", device, use_labels=use_labels),
        b.get_measure("b", device, use_labels=use_labels),
    )


def _read_data_frames(inputs: dict[str, Any]) -> list[Any]:
    """Return the inputs, with each data frame read as :func:`otdist.embed` reads it."""
    # True takes a label by its name only, since a distance has no option to choose another.
    options = EmbeddingOptions(label_column=True)
    pipelines = {
        name: Pipeline(data, None, options, name=name)
        for name, data in inputs.items()
        if is_data_frame(data)
    }
    for name, pipeline in pipelines.items():
        if (kind := pipeline.source.kind) != "features":
            raise ValueError(f"{name} contains {kind} data; encode it with otdist.embed first")
    check_comparable(list(pipelines.values()))
    return [pipelines[k].read_embeddings() if k in pipelines else inputs[k] for k in inputs]


def _prepare_input(data: Any, name: str) -> PreparedInput:
    if isinstance(data, PreparedInput):
        return data
    if isinstance(data, Gaussian):
        return PreparedInput(data)
    return PreparedInput(apply_label_rules(as_embeddings(data, name), name))


def _shift_large_integers(
    a: PreparedInput, b: PreparedInput
) -> tuple[PreparedInput, PreparedInput]:
    """Return both inputs with values that float64 holds exactly, moved together if necessary."""
    rows = {
        name: data for name, data in (("a", a.data), ("b", b.data)) if isinstance(data, Embeddings)
    }
    if all(find_inexact_row(data.features) is None for data in rows.values()):
        return a, b
    if [data.features.dtype for data in rows.values()] == [torch.int64, torch.int64]:
        ends = torch.stack(
            [end.cpu() for data in rows.values() for end in data.features.aminmax(dim=0)]
        )
        midrange = ends.amin(0) // 2 + ends.amax(0) // 2 + ends.amax(0) % 2
        rows = {name: copy.copy(data) for name, data in rows.items()}
        for data in rows.values():
            data.features = data.features - midrange.to(data.features.device)
    for name, data in rows.items():
        check_exact_in_float64(data.features, name)
    return PreparedInput(rows["a"]), PreparedInput(rows["b"])
