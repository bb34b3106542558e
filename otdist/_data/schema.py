"""The table columns behind a feature matrix, and their matching by name across inputs.

Each table is encoded without reference to any other. Its schema is stored in its provenance, so
that rows or statistics can later be mapped to the schema that the inputs of a call have in common.
"""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from otdist._data.labels import normalize_text
from otdist._data.validation import Provenance, check_same_columns, format_names

#: Above this many categories, a column is hashed into this many, which bounds the feature count.
MAX_CATEGORIES = 256
#: The category of a missing value.
MISSING_CATEGORY = ""

_NUMBER = re.compile(r"\d+")
# With this many columns, a series may skip numbers, as wavelengths do. "pm10, pm25" is no series.
_MIN_SPARSE_SERIES_LENGTH = 8


@dataclass(frozen=True)
class ColumnEncoding:
    """How one column became features.

    Attributes:
        type: ``"number"``, ``"boolean"`` and ``"date"`` have one feature, followed by a 0/1
            indicator if values are missing. ``"category"`` has one 0/1 feature per category.
            ``"empty"`` has no values and no features.
        fill_value: The value that replaces missing ones, or ``None`` if there are none.
        is_hashed: Whether ``categories`` are the results of ``hash_category``.
    """

    name: str
    type: str = "number"
    fill_value: float | None = None
    categories: tuple[str, ...] = ()
    is_hashed: bool = False

    @property
    def width(self) -> int:
        if self.type in ("category", "empty"):
            return len(self.categories)
        return 1 if self.fill_value is None else 2

    @classmethod
    def from_categories(
        cls, name: str, categories: set[str], is_hashed: bool = False
    ) -> "ColumnEncoding":
        is_hashed |= len(categories) > MAX_CATEGORIES
        names = map(str, range(MAX_CATEGORIES)) if is_hashed else sorted(categories)
        return cls(name, "category", None, tuple(names), is_hashed)

    def find_categories(self, categories: Sequence[str]) -> list[int]:
        """Return the index of the feature of each of ``categories``, which are not hashed."""
        if self.is_hashed:
            return list(map(hash_category, categories))
        indices = {category: index for index, category in enumerate(self.categories)}
        return [indices[category] for category in categories]


def hash_category(category: str) -> int:
    return zlib.crc32(category.encode()) % MAX_CATEGORIES


@dataclass(frozen=True)
class Schema:
    """The columns of a table, in the order of their features.

    Attributes:
        is_vector: Whether the columns form one vector, as opposed to separate measurements.
    """

    columns: tuple[ColumnEncoding, ...]
    is_vector: bool

    @classmethod
    def from_names(cls, names: Sequence[str]) -> "Schema":
        """Return the schema of numeric columns without missing values."""
        keys = create_column_keys(names)
        return cls(tuple(map(ColumnEncoding, keys)), is_numbered_series(keys))

    @classmethod
    def from_provenance(cls, provenance: Provenance, dim: int) -> "Schema | None":
        """Return the schema of ``dim`` features, or ``None`` if they are not a table's columns."""
        if "schema" not in provenance:
            schema = cls.from_names(json.loads(provenance.get("columns", "[]")))
        elif not isinstance(fields := json.loads(provenance["schema"]), dict):
            return None
        else:
            columns = (
                ColumnEncoding(**column | {"categories": tuple(column["categories"])})
                for column in fields["columns"]
            )
            schema = cls(tuple(columns), fields["is_vector"])
        return schema if schema.width == dim else None

    def to_provenance(self) -> dict[str, str]:
        """Return the column names, and the rest of the schema unless the names imply it."""
        provenance = {"columns": json.dumps(self.names)}
        is_implied = self == Schema.from_names(self.names)
        return provenance if is_implied else provenance | {"schema": json.dumps(asdict(self))}

    def to_input_provenance(self) -> dict[str, str]:
        """Return the provenance of features that user code computed from these columns.

        They have no schema, but are comparable only if that code received the same indicators.
        """
        indicators = {
            column.name: column.categories or "missing"
            for column in self.columns
            if column.categories or column.fill_value is not None
        }
        return {
            "columns": json.dumps(self.names),
            "schema": json.dumps([*indicators.items()] or None),
        }

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def is_positional(self) -> bool:
        """Whether the names are only positions, as in a file without a header."""
        return all(re.fullmatch(r"(column)?\d+", name) for name in self.names)


def create_column_keys(names: Sequence[str]) -> list[str]:
    """Return the names by which columns are matched. Letter case is kept only if it matters."""
    keys = list(map(normalize_text, names))
    return keys if len(set(keys)) == len(keys) else [name.strip() for name in names]


def is_numbered_series(names: Sequence[str]) -> bool:
    """Return True for names that differ only in their numbers, such as ``f0, f1, f2``."""
    if len(names) < 2 or len({_NUMBER.sub("0", name) for name in names}) > 1:
        return False
    numbers = {int(number) for name in names for number in _NUMBER.findall(name)[-1:]}
    return len(names) >= _MIN_SPARSE_SERIES_LENGTH or max(numbers) - min(numbers) < len(names)


def record_column_names(frame: Any) -> Provenance:
    """Return the provenance of a numeric data frame's columns, or none for any other object."""
    if not hasattr(frame, "columns") or not hasattr(frame, "dtypes"):
        return {}
    return Schema.from_names(list(map(str, frame.columns))).to_provenance()


def merge_schemas(schemas: Sequence[Schema], names: Sequence[str]) -> tuple[Schema, list[Schema]]:
    """Return the common schema, and ``schemas`` with the column names that it uses.

    Args:
        names: The name of each input in error messages.
    """
    first = next((index for index, schema in enumerate(schemas) if not schema.is_positional), 0)
    renamed = [
        _match_names(schema, schemas[first], (name, names[first]))
        for schema, name in zip(schemas, names, strict=True)
    ]
    by_name = [{column.name: column for column in schema.columns} for schema in renamed]
    columns = []
    for name in renamed[first].names:
        encodings = [each.get(name, ColumnEncoding(name, "empty")) for each in by_name]
        if any(encoding.type != "empty" for encoding in encodings):
            columns.append(_merge_encodings(encodings, names))
    return Schema(tuple(columns), any(schema.is_vector for schema in schemas)), renamed


def _match_names(schema: Schema, reference: Schema, names: tuple[str, str]) -> Schema:
    """Return ``schema`` with the names of ``reference``, or name the columns that either lacks."""
    clauses = []
    for owner, other, name in ((reference, schema, names[0]), (schema, reference, names[1])):
        present = set(other.names)
        if lacking := [c.name for c in owner.columns if c.width and c.name not in present]:
            clauses.append(f"{name} lacks {format_names(lacking)}")
    if not clauses:
        return schema
    if not schema.is_positional:
        raise ValueError(
            f"{names[1]} and {names[0]} have different columns: {', and '.join(clauses)}; choose "
            "common ones with column= (--column) or exclude_columns= (--exclude-columns)"
        )
    check_same_columns(len(schema.columns), len(reference.columns), names)
    pairs = zip(schema.columns, reference.names, strict=True)
    return replace(schema, columns=tuple(replace(column, name=name) for column, name in pairs))


def _merge_encodings(encodings: list[ColumnEncoding], names: Sequence[str]) -> ColumnEncoding:
    """Return an encoding that represents the values of every input. Its ``fill_value`` is 0."""
    name = encodings[0].name
    types = {each.type: input_name for each, input_name in zip(encodings, names, strict=True)}
    has_empty = types.pop("empty", None) is not None
    if types.keys() == {"number", "boolean"}:
        del types["boolean"]
    if len(types) > 1:
        actual = " but ".join(f"{type_} in {input_name}" for type_, input_name in types.items())
        raise ValueError(
            f"the column {name!r} has the type {actual}; convert it, or pass exclude_columns= "
            "(--exclude-columns)"
        )
    if "category" in types:
        categories = {category for each in encodings for category in each.categories}
        categories |= {MISSING_CATEGORY} if has_empty else set()
        is_hashed = any(each.is_hashed for each in encodings)
        return ColumnEncoding.from_categories(name, categories, is_hashed)
    has_missing = has_empty or any(each.fill_value is not None for each in encodings)
    return ColumnEncoding(name, next(iter(types)), 0.0 if has_missing else None)
