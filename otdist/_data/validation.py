"""Validation and conversion of arrays, labels, options and provenance."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otdist._runtime.memory import check_free_memory

ClassNames = tuple[int, ...] | tuple[str, ...]
Provenance = Mapping[str, str]

# Sums of squares of such values stay far inside float64's range.
_MAX_MAGNITUDE = 1e100
# Every integer up to this magnitude is exact in float64.
_MAX_EXACT_INTEGER = 2**53
# Enough for the pixels of a 2,048 x 2,048 color image.
_MAX_COLUMNS = 1 << 24
# The relative asymmetry that float32 arithmetic or a finite difference can cause.
_MAX_ASYMMETRY = 5e-4
# The negative eigenvalue, relative to the spectrum's norm, that low precision can cause.
_MAX_NEGATIVE_EIGENVALUE = 1e-3
# These limits keep a message about a wide table readable.
_MAX_NAME_LENGTH, _MAX_LISTED_NAMES = 40, 16
_LEADING_NAMES, _TRAILING_NAMES = 10, 4
# The provenance keys that describe a table's columns, as opposed to the encoder.
_TABLE_KEYS = {"columns", "schema"}


def is_sparse_matrix(values: Any) -> bool:
    """Return True for a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(values, "tocsr")


def as_real_tensor(values: Any, name: str) -> Tensor:
    """Return ``values`` as a tensor, sharing memory where that is safe."""
    if isinstance(values, Tensor):
        if values.is_complex() or values.layout != torch.strided:
            raise ValueError(
                f"{name} must be dense and real, not a {values.layout} tensor of {values.dtype}"
            )
        # Torch has few operations for the wider unsigned types.
        if values.dtype == torch.uint64:
            return as_real_tensor(values.cpu().numpy(), name).to(values.device)
        return values.double() if values.dtype in (torch.uint16, torch.uint32) else values
    if is_sparse_matrix(values):
        dense_bytes = math.prod(values.shape) * values.dtype.itemsize
        check_free_memory(dense_bytes, f"converting {name} to a dense matrix")
        values = values.toarray()
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries; fill them or drop their rows")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must contain real numbers, but this {type(values).__name__} is {array.dtype}"
        )
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    is_unsupported = is_wide_unsigned or array.itemsize > 8
    dtype: Any = np.float64 if is_unsupported else array.dtype.newbyteorder("=")
    if is_wide_unsigned and array.itemsize == 8 and array.max(initial=0) > _MAX_EXACT_INTEGER:
        if array.max() >= 2**63:
            raise ValueError(f"{name} has the integer {array.max()}, over the limit of 2^63 - 1")
        dtype = np.int64
    return torch.from_numpy(np.require(array, dtype, ["C", "A", "W", "E"]))


def check_finite(values: Tensor, name: str) -> None:
    """Reject NaN, infinity and values too large to square, naming the first invalid row."""
    if not values.is_floating_point():
        return
    values = values.detach()
    if all(abs(extreme.item()) <= _MAX_MAGNITUDE for extreme in values.aminmax()):
        return
    magnitudes = values.reshape(len(values), -1).abs().amax(1).double()
    row = int((~(magnitudes <= _MAX_MAGNITUDE)).nonzero()[0])
    magnitude = float(magnitudes[row])
    cause = "infinity" if math.isinf(magnitude) else f"a value beyond {_MAX_MAGNITUDE:g}"
    raise ValueError(f"{name} has {'NaN' if math.isnan(magnitude) else cause} in row {row}")


def find_inexact_row(features: Tensor) -> int | None:
    """Return the index of the first row with an integer that float64 would round, if any."""
    if features.dtype != torch.int64:
        return None
    if all(abs(extreme.item()) <= _MAX_EXACT_INTEGER for extreme in features.aminmax()):
        return None
    rounded = features.double()
    is_inexact = (rounded >= 2.0**63) | (rounded.long() != features)
    rows = is_inexact.any(1).nonzero()
    return int(rows[0]) if len(rows) else None


def check_exact_in_float64(features: Tensor, name: str) -> None:
    if (row := find_inexact_row(features)) is not None:
        raise ValueError(
            f"{name} has an integer in row {row} that float64 cannot hold exactly; use a coarser "
            "unit, or convert it to float64 to accept the rounding"
        )


def as_feature_matrix(values: Any, name: str) -> Tensor:
    """Return ``values`` as a finite ``(n, d)`` tensor with at least one row and column."""
    features = as_real_tensor(values, name)
    if features.ndim > 2 and sum(size != 1 for size in features.shape[1:]) <= 1:
        features = features.flatten(1)
    shape = tuple(features.shape)
    if shape[:1] == (0,):
        raise ValueError(f"{name} has no rows: its shape is {shape}")
    if features.ndim != 2:
        advice = (
            "reshape it to (n, 1) for n rows or to (1, d) for one row"
            if features.ndim < 2
            else "flatten or encode each item first"
        )
        raise ValueError(f"{name} must be 2-D (rows, columns) but has shape {shape}; {advice}")
    if shape[1] == 0:
        raise ValueError(f"{name} has no columns: its shape is {shape}")
    check_column_count(shape[1], name)
    check_finite(features, name)
    return features


def check_column_count(column_count: int, name: str, advice: str = "") -> None:
    if column_count > _MAX_COLUMNS:
        raise ValueError(
            f"{name} has {column_count:,} columns, over the limit of {_MAX_COLUMNS:,}{advice}"
        )


def as_row_weights(values: Any, row_count: int, device: torch.device) -> Tensor:
    """Return ``values`` as one non-negative float64 weight per row."""
    weights = as_real_tensor(values, "weights").detach().to(device, torch.float64)
    check_one_per_row(tuple(weights.shape), "weights", row_count)
    weights = weights.reshape(-1)
    check_finite(weights, "weights")
    if (is_negative := weights < 0).any():
        row = int(is_negative.nonzero()[0])
        raise ValueError(f"weights has a negative entry in row {row}: {float(weights[row]):g}")
    if not weights.any():
        raise ValueError(f"weights is zero for all {len(weights)} rows")
    return weights


def check_one_per_row(shape: tuple[int, ...], name: str, row_count: int) -> None:
    """Require the shape ``(row_count,)`` or ``(row_count, 1)``."""
    if not shape or shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have one entry per row but has shape {shape}")
    if shape[0] != row_count:
        raise ValueError(f"{name} has {shape[0]} entries but features has {row_count} rows")


def check_same_columns(left: int, right: int, names: tuple[str, str] = ("a", "b")) -> None:
    if left != right:
        raise ValueError(f"{names[0]} has {left} columns but {names[1]} has {right}")


def format_names(names: Collection[str]) -> str:
    """Return a list of names for a message, abbreviated if it is long."""
    quoted = [repr(name[:_MAX_NAME_LENGTH]) for name in names]
    if len(quoted) > _MAX_LISTED_NAMES:
        omitted = slice(_LEADING_NAMES, -_TRAILING_NAMES)
        quoted[omitted] = [f"{len(quoted[omitted])} more"]
    return ", ".join(quoted)


def check_same_provenance(
    left: Provenance, right: Provenance, names: tuple[str, str] = ("a", "b")
) -> None:
    """Reject features from different encoders, or from different table columns."""
    check_same_encoder(left, right, names)
    if "columns" not in left or "columns" not in right:
        return
    # The output of user code on numbers has the schema "null", or none in an older file.
    schemas = {provenance.get("schema", "null") for provenance in (left, right)}
    if left["columns"] != right["columns"] or len(schemas) > 1:
        raise ValueError(
            f"{names[0]} and {names[1]} have different columns or categories, or the same columns "
            "in different orders; list them with column= (--column), or pass both tables to "
            "compare_datasets"
        )


def check_same_encoder(left: Provenance, right: Provenance, names: tuple[str, str]) -> None:
    """Reject features from different encoders or settings.

    A provenance without an encoder matches any. Equal weights match under any name or path.
    """
    if "encoder" not in left or "encoder" not in right:
        return
    keys = (left.keys() | right.keys()) - _TABLE_KEYS
    if "revision" in left and "revision" in right:
        keys.discard("encoder")
    if differing := sorted(key for key in keys if left.get(key) != right.get(key)):
        first, second = (_describe_encoder(provenance, differing) for provenance in (left, right))
        raise ValueError(
            f"{names[0]} was made by {first} but {names[1]} by {second}; embed both in the same way"
        )


def _describe_encoder(provenance: Provenance, keys: list[str]) -> str:
    details = [f"{key} {provenance[key]}" for key in keys if key in provenance and key != "encoder"]
    return provenance.get("encoder", "an encoder") + (f" ({', '.join(details)})" if details else "")


def check_choice(value: object, name: str, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_between(value: Any, name: str, low: float, high: float, *, closed: bool = False) -> None:
    """Require a number in ``(low, high)``, or in ``[low, high)`` if ``closed``."""
    if isinstance(value, numbers.Real) and (low < float(value) < high or (closed and value == low)):
        return
    bounds = f"{'at least' if closed else 'above'} {low:g}"
    if math.isfinite(high):
        bounds += f" and below {high:g}"
    raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")


def check_count(value: Any, name: str, minimum: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def symmetrize(matrices: Tensor, name: str) -> Tensor:
    """Return the symmetric part, and reject more asymmetry than rounding error explains."""
    symmetric = matrices.mT.clone(memory_format=torch.contiguous_format).add_(matrices).div_(2)
    # The skew part is orthogonal to the symmetric part, so these two norms determine its norm.
    norms = torch.linalg.matrix_norm(matrices.detach())
    symmetric_norms = torch.linalg.matrix_norm(symmetric.detach())
    if (symmetric_norms < math.sqrt(1 - _MAX_ASYMMETRY**2) * norms).any():
        raise ValueError(f"{name} is not symmetric")
    return symmetric


def check_semidefinite(eigenvalues: Tensor, name: str) -> None:
    """Reject ascending ``eigenvalues`` that are more negative than rounding error explains."""
    smallest = eigenvalues[..., 0]
    if (is_invalid := smallest < -_MAX_NEGATIVE_EIGENVALUE * eigenvalues.norm(dim=-1)).any():
        value = float(smallest[is_invalid].min())
        raise ValueError(f"{name} is not positive semi-definite: it has the eigenvalue {value:.3g}")
