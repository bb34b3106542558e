"""One encoding and one scale for the table columns of all the inputs of a call.

Both steps are affine in the features, so they apply to rows and to statistics alike.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from otdist._data.embeddings import Embeddings
from otdist._data.schema import MISSING_CATEGORY, ColumnEncoding, Schema, merge_schemas
from otdist._data.validation import check_same_columns, check_same_provenance
from otdist._gaussian.gaussian import Gaussian

Data = Embeddings | Gaussian
_Data = TypeVar("_Data", bound=Data)

# Relative to the mean: the rounding error of a float64 variance, and of storing a float32 value.
_CONSTANT_RTOL, _FLOAT32_RTOL = 1e-13, 2.0**-23


@dataclass(frozen=True)
class AffineMap:
    """``y[targets[k]] += coefficients[k] * x[sources[k]]`` for every k, from ``y = offset``."""

    sources: Tensor
    targets: Tensor
    coefficients: Tensor
    offset: Tensor

    @classmethod
    def between(cls, schema: Schema, common: Schema) -> "AffineMap":
        """Return the map from the features of ``schema`` to those of ``common``."""
        located = {column.name: (column, start) for column, start in _locate_columns(schema)}
        entries: list[tuple[int, int, float]] = []
        offset = torch.zeros(common.width, dtype=torch.float64, device="cpu")
        for merged, target in _locate_columns(common):
            column, source = located.get(merged.name, (ColumnEncoding(merged.name, "empty"), 0))
            if column.type == "empty" and merged.type == "category":
                offset[target + merged.find_categories([MISSING_CATEGORY])[0]] = 1
            elif column.type == "empty":
                offset[target], offset[target + 1] = merged.fill_value or 0, 1
            elif column.type == "category":
                indices = merged.find_categories(column.categories)
                for index, merged_index in enumerate(indices):
                    target_index = index if column.is_hashed else merged_index
                    entries.append((source + index, target + target_index, 1))
            else:
                entries.append((source, target, 1))
                if column.fill_value is not None and merged.fill_value is not None:
                    correction = merged.fill_value - column.fill_value
                    entries += [(source + 1, target, correction), (source + 1, target + 1, 1)]
        sources, targets, coefficients = torch.tensor(entries, dtype=offset.dtype, device="cpu").T
        return cls(sources.long(), targets.long(), coefficients, offset)

    def multiply(self, rows: Tensor) -> Tensor:
        """Return the linear part of the map of ``(n, d)`` rows, in float64."""
        terms = rows[:, self.sources.to(rows.device)] * self.coefficients.to(rows.device)
        result = terms.new_zeros(len(rows), len(self.offset))
        return result.index_add_(1, self.targets.to(rows.device), terms)

    def map_rows(self, rows: Tensor) -> Tensor:
        return self.multiply(rows).add_(self.offset.to(rows.device))

    def map_data(self, data: _Data) -> _Data:
        mapped = copy.copy(data)
        if isinstance(mapped, Embeddings):
            mapped.features = self.map_rows(mapped.features)
        elif isinstance(mapped, Gaussian):
            mapped.mean = self.map_rows(mapped.mean[None])[0]
            mapped.covariance = self.multiply(self.multiply(mapped.covariance).T)
        return mapped


def get_schema(data: Data) -> Schema | None:
    return Schema.from_provenance(data.provenance, data.dim) if data.provenance else None


def align_columns(inputs: Sequence[Data], names: Sequence[str]) -> list[Data]:
    """Return the inputs with the same features in the same order. Arrays match by position."""
    aligned = list(inputs)
    layouts = {(data.provenance.get("columns"), data.provenance.get("schema")) for data in inputs}
    if len(layouts) > 1:
        schemas = {i: schema for i, data in enumerate(inputs) if (schema := get_schema(data))}
        if len(schemas) > 1:
            common, renamed = merge_schemas(list(schemas.values()), [names[i] for i in schemas])
            if any(column.fill_value is not None for column in common.columns):
                tables = [inputs[index] for index in schemas]
                common = _fit_fill_values(common, renamed, tables)
            for index, schema in zip(schemas, renamed, strict=True):
                aligned[index] = _convert_schema(inputs[index], schema, common)
    for data, name in zip(aligned, names, strict=True):
        check_same_provenance(aligned[0].provenance, data.provenance, (names[0], name))
        check_same_columns(aligned[0].dim, data.dim, (names[0], name))
    return aligned


def select_columns(data: Data, names: Sequence[str]) -> Data:
    """Return ``data``, which has a schema, with only these of its columns."""
    schema = get_schema(data)
    assert schema is not None
    if list(names) == schema.names:
        return data
    if not names:
        raise ValueError("exclude_columns leaves no column")
    columns = tuple(schema.columns[schema.names.index(name)] for name in names)
    selected = _convert_schema(data, schema, replace(schema, columns=columns))
    if isinstance(selected, Embeddings):
        selected.report = {}
    return selected


def _convert_schema(data: Data, schema: Schema, common: Schema) -> Data:
    is_unchanged = schema.columns == common.columns
    converted = (
        copy.copy(data) if is_unchanged else AffineMap.between(schema, common).map_data(data)
    )
    provenance = {key: value for key, value in data.provenance.items() if key != "schema"}
    converted.provenance = provenance | common.to_provenance()
    return converted


def _fit_fill_values(common: Schema, schemas: list[Schema], inputs: list[Data]) -> Schema:
    """Return ``common`` with missing values filled by the mean of all inputs' present values."""
    # The fill values of ``common`` are 0, so missing values add nothing to these sums.
    means = [
        AffineMap.between(schema, common).map_rows(_compute_mean(data)[None])[0]
        for schema, data in zip(schemas, inputs, strict=True)
    ]
    mean = (_compute_row_fractions(inputs) @ torch.stack(means)).tolist()
    columns = []
    for column, start in _locate_columns(common):
        if column.fill_value is not None and mean[start + 1] < 1:
            column = replace(column, fill_value=mean[start] / (1 - mean[start + 1]))
        columns.append(column)
    return replace(common, columns=tuple(columns))


def has_measurements(inputs: Sequence[Data]) -> bool:
    """Return True if every input is a table of separate measurements."""
    return all(schema is not None and not schema.is_vector for schema in map(get_schema, inputs))


def standardize_columns(inputs: Sequence[Data]) -> list[Data]:
    """Return aligned inputs with a mean of 0 and a variance of 1 over the rows of all of them.

    Indicators of categories and of missing values have no unit, and stay 0 or 1.
    """
    means = torch.stack(list(map(_compute_mean, inputs)))
    variances = torch.stack(list(map(_compute_variance, inputs)))
    fractions = _compute_row_fractions(inputs)
    mean = fractions @ means
    within, between = fractions @ variances, fractions @ (means - mean).square()
    # Dividing by the deviation of a constant column would amplify its rounding error.
    is_constant = within.sqrt() <= _CONSTANT_RTOL * mean.abs()
    is_constant &= between.sqrt() <= _FLOAT32_RTOL * mean.abs()
    coefficients = (within + between).rsqrt().masked_fill(is_constant, 0)
    if schema := next(filter(None, map(get_schema, inputs)), None):
        for column, start in _locate_columns(schema):
            indicators = slice(start + (column.type != "category"), start + column.width)
            mean[indicators], coefficients[indicators] = 0, 1
    return [_rescale(data, mean, coefficients) for data in inputs]


def _rescale(data: Data, mean: Tensor, coefficients: Tensor) -> Data:
    scaled = copy.copy(data)
    device = (data.features if isinstance(data, Embeddings) else data.mean).device
    mean, coefficients = mean.to(device), coefficients.to(device)
    if isinstance(scaled, Embeddings):
        scaled.features = (scaled.features.double() - mean).mul_(coefficients)
    else:
        scaled.mean = (scaled.mean - mean) * coefficients
        scaled.covariance = scaled.covariance * coefficients.outer(coefficients)
    return scaled


def _locate_columns(schema: Schema) -> list[tuple[ColumnEncoding, int]]:
    """Return each column with the index of its first feature."""
    starts = itertools.accumulate((column.width for column in schema.columns), initial=0)
    return list(zip(schema.columns, starts, strict=False))


def _compute_row_fractions(inputs: Sequence[Data]) -> Tensor:
    """Return each input's fraction of the rows. If a row count is unknown, they are equal."""
    counts = [data.count_rows() for data in inputs]
    weights = torch.tensor(counts if all(counts) else [1] * len(counts), device="cpu").double()
    return weights / weights.sum()


def _average_rows(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows.mean(0) if weights is None else (weights / weights.sum()) @ rows


def _compute_mean(data: Data) -> Tensor:
    if isinstance(data, Gaussian):
        return data.mean.detach().cpu()
    return _average_rows(data.features.detach().double(), data.weights).cpu()


def _compute_variance(data: Data) -> Tensor:
    """Return the variance of each feature, divided by the row count."""
    if isinstance(data, Gaussian):
        correction = 1 - 1 / data.count if data.count else 1
        return data.covariance.detach().diagonal().cpu() * correction
    rows = data.features.detach().double()
    deviations = rows - _average_rows(rows, data.weights)
    return _average_rows(deviations.square_(), data.weights).cpu()
