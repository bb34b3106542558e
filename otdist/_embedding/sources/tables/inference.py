"""The type and the values of each column of a table."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from otdist._data.labels import normalize_text
from otdist._embedding.sources.columns import TEXT_NAMES, ColumnSelection
from otdist._embedding.sources.files import get_file_modality
from otdist._embedding.sources.records import infer_media_modality
from otdist._embedding.sources.tables import cells as parsers
from otdist._embedding.sources.tables.table import Table

# The rows that select the parser of a column. The parser then checks every row.
_SAMPLE_ROWS = 100
# Bounds the time that detecting the decimal separator takes in a wide table.
_MAX_SAMPLE_CELLS = 5000
# Fewer rows are converted faster than threads start.
_MIN_PARALLEL_ROWS = 10_000
# Fewer distinct values than this are not evidence of an identifier.
_MIN_IDENTIFIER_COUNT = 10
# If this fraction of the cells are numbers or dates, the others are mistakes and not codes.
_MIN_PARSED_FRACTION = 0.9
# A count with a capped or named level, such as 0, 1, 2, 3+, has at most this many levels.
_MAX_LEVEL_COUNT = 12
# Free text has at least this many words per cell, or characters in a script without spaces.
_MIN_TEXT_WORDS, _MIN_TEXT_CHARACTERS = 2, 10
# Capitalized cells with fewer words than this are names of people, places or products.
_MAX_NAME_WORDS = 4
# If almost all of this many first cells are distinct words, the others are not examined.
_PREFIX_ROWS, _MIN_DISTINCT_FRACTION = 10_000, 0.99
# The names of columns that are identifiers if their values are distinct integers or strings.
_KEY_NAME = re.compile(
    r"(.*[\W_])?(#|no|nr|num|number|key|code|index|idx|serial|record|ids|sl|sn)\.?|.*(?<![abo])id"
    r"|.*(name|address|phone|(row|record|account|order|serial|case)(no|num|number))"
)
# These are identifiers even if their values repeat: "StoreId" and "userid", but not "amount_paid".
_ID_SUFFIX_NAME = re.compile(
    r".*[a-z\d]I[dD]|(?i:.*(user|item|movie|customer|client|product|order|patient|session|account"
    r"|employee|student|subject|member|person|device|store)id)"
)


@dataclass(frozen=True)
class Column:
    """A column of a table.

    Attributes:
        cells: The cells as the table holds them.
        type: ``"number"``, ``"boolean"``, ``"date"``, ``"category"``, ``"text"``, ``"vector"``,
            ``"image"``, ``"audio"``, ``"other"`` or ``"empty"``.
        values: For the first three types, numbers with NaN for the missing ones.
        error: Why the column cannot be used, which is reported only if it is selected.
        is_identifier: Whether the column is excluded unless it is selected explicitly.
    """

    name: str
    cells: Any
    type: str
    values: Any = None
    error: str | None = None
    is_identifier: bool = False

    @property
    def has_strings(self) -> bool:
        return _is_string(getattr(self.cells, "type", pa.null()))

    @cached_property
    def levels(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, in which null is empty, and each row's index into them."""
        distinct, indices = _encode_dictionary(self.cells)
        return distinct.cast(pa.large_string()).fill_null("").to_pylist(), indices

    def read_objects(self, rows: slice) -> list[Any]:
        return _to_objects(self.cells[rows])


def infer_columns(table: Table, options: ColumnSelection) -> list[Column]:
    parser = _ColumnParser(table, options)
    arguments = table.names, map(_decode, table.columns)
    if len(table) < _MIN_PARALLEL_ROWS:
        return list(map(parser.infer_column, *arguments))
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        return list(executor.map(parser.infer_column, *arguments))


def _is_string(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string())


def _decode(cells: Any) -> Any:
    """Return a column with one of Arrow's plain types in place of an encoded one."""
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    if pa.types.is_dictionary(cells.type):
        return _decode(cells.cast(cells.type.value_type))
    if isinstance(cells.type, pa.BaseExtensionType):
        return pa.chunked_array([chunk.storage for chunk in cells.chunks], cells.type.storage_type)
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def _encode_dictionary(cells: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    chunks = cells.dictionary_encode(null_encoding="encode").chunks
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def has_only_integers(values: np.ndarray) -> bool:
    """Return True if no value has a fractional part."""
    if values.dtype.kind != "f":
        return True
    return not any(np.any(part > np.floor(part)) for part in (values[:_SAMPLE_ROWS], values))


class _ColumnParser:
    def __init__(self, table: Table, options: ColumnSelection) -> None:
        self._table, self._options = table, options
        sample_rows = min(_SAMPLE_ROWS, 1 + _MAX_SAMPLE_CELLS // len(table.columns))
        samples = [
            chunk.cast(pa.large_string())
            for cells in table.columns
            if isinstance(cells, pa.ChunkedArray) and _is_string(cells.type)
            for chunk in cells[:sample_rows].chunks
        ]
        sample = parsers.clean_cells(pa.chunked_array(samples, pa.large_string()).combine_chunks())
        separators = (
            {options.decimal} if options.decimal else parsers.detect_decimal_separators(sample)
        )
        # The decimal separator of cells such as 1,234 and 1.234, which either one can read.
        self._decimal = separators.pop() if len(separators) == 1 else None
        if not separators and table.delimiter == ",":
            self._decimal = "."

    def infer_column(self, name: str, cells: Any) -> Column:
        if not isinstance(cells, pa.ChunkedArray) or pa.types.is_nested(cells.type):
            return Column(name, cells, _infer_object_type(cells))
        if cells.null_count == len(cells):
            return Column(name, cells, "empty")
        if _is_string(cells.type):
            return self._infer_from_text(name, cells)
        if pa.types.is_boolean(cells.type):
            values = parsers.to_floats(cells) if cells.null_count else cells.to_numpy()
            return Column(name, cells, "boolean", values)
        if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
            return Column(name, cells, "date", parsers.convert_times(cells))
        if pa.types.is_time(cells.type) or pa.types.is_duration(cells.type):
            return Column(name, cells, "number", parsers.convert_times(cells))
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return _create_number_column(name, cells, cells.to_numpy())
        if pa.types.is_decimal(cells.type):
            return _create_number_column(name, cells, parsers.to_floats(cells))
        return Column(name, cells, _infer_object_type(cells))

    def _infer_from_text(self, name: str, cells: pa.ChunkedArray) -> Column:
        if (values := self._parse_plain_numbers(cells)) is not None:
            return _create_number_column(name, cells, values)
        if (dates := parsers.parse_iso_dates(cells)) is not None:
            return Column(name, cells, "date", dates)
        sample = parsers.clean_cells(cells[:_SAMPLE_ROWS]).drop_null().to_pylist()
        if sample and parsers.are_vectors(sample):
            return Column(name, cells, "vector")
        modalities = set(map(get_file_modality, sample))
        if modalities in ({"image"}, {"audio"}) and not any("://" in text for text in sample):
            is_found = self._table.resolve_path(sample[0]).exists()
            return Column(name, cells, str(modalities.pop()), is_identifier=not is_found)
        if len(cells) > _PREFIX_ROWS and (column := _infer_from_prefix(name, cells)) is not None:
            return column

        distinct, indices = _encode_dictionary(cells)
        booleans, distinct = parsers.parse_booleans(distinct), parsers.clean_cells(distinct)
        if distinct.null_count == len(distinct):
            return Column(name, cells, "empty")
        if booleans is not None:
            return Column(name, cells, "boolean", booleans[indices])
        if (column := self._parse_distinct(name, cells, distinct, indices)) is not None:
            return column
        is_present = distinct.is_valid().to_numpy(zero_copy_only=False)
        return _create_string_column(name, cells, distinct.drop_null(), is_present[indices].sum())

    def _parse_plain_numbers(self, cells: pa.ChunkedArray) -> np.ndarray | None:
        """Return the values if Arrow's cast reads every cell, which is the usual case."""
        if self._decimal is None and self._table.delimiter == ";":
            return None  # 1.234 is ambiguous.
        for prepare in (lambda part: part, parsers.clean_cells):
            with contextlib.suppress(pa.ArrowInvalid):
                # The sample fails sooner than the complete column.
                parsers.cast_numbers(prepare(cells[:_SAMPLE_ROWS]), self._decimal)
                return parsers.cast_numbers(prepare(cells), self._decimal)
        return None

    def _parse_distinct(
        self, name: str, cells: pa.ChunkedArray, distinct: pa.Array, indices: np.ndarray
    ) -> Column | None:
        """Return the column if its ``distinct`` clean cells are numbers or dates."""
        sample = distinct.drop_null()[:_SAMPLE_ROWS]
        is_date = parsers.looks_like_dates(sample)
        if not pc.any(parsers.match_cells(sample, r"^\PL*\pN")).as_py() and not is_date:
            return None
        if (durations := parsers.parse_durations(distinct)) is not None:
            return Column(name, cells, "number", durations[indices])
        if is_date:
            if (dates := parsers.parse_iso_dates(distinct)) is not None:
                return Column(name, cells, "date", dates[indices])
            column_type, readings = "date", parsers.parse_dates(distinct)
            preferred = {True: 0, False: 1, None: None}[self._options.day_first]
            advice = "day_first=True (--day-first) or day_first=False (--no-day-first)"
        else:
            column_type, distinct = "number", parsers.strip_common_unit(distinct)
            readings = parsers.parse_numbers(distinct, "."), parsers.parse_numbers(distinct, ",")
            preferred = self._choose_decimal(distinct)
            advice = "decimal='.' or decimal=',' (--decimal)"

        counts = np.bincount(indices) * distinct.is_valid().to_numpy(False)
        failures = [counts * np.isnan(reading) for reading in readings]
        is_tie = failures[0].sum() == failures[1].sum()
        best = (preferred or 0) if is_tie else int(failures[1].sum() < failures[0].sum())
        values, error = readings[best], None

        def locate(is_invalid: np.ndarray) -> str:
            row = int(is_invalid[indices].argmax())
            return f"row {row} has {cells[row].as_py()[:80]!r} in column {name!r}"

        if failures[best].any():
            is_text = normalize_text(name) in TEXT_NAMES
            if is_text or not _are_mistakes(values, failures[best], counts):
                return None
            error = (
                f"{locate(failures[best] > 0)}, whose other values are {column_type}s; correct "
                "it, or pass exclude_columns= (--exclude-columns)"
            )
        elif is_tie and preferred is None and (differs := abs(np.subtract(*readings)) > 0).any():
            error = f"{locate(differs)}, which is ambiguous; pass {advice}"
        if column_type == "number" and error is None:
            return _create_number_column(name, cells, values[indices])
        return Column(name, cells, column_type, values[indices], error)

    def _choose_decimal(self, distinct: pa.Array) -> int | None:
        """Return 0 for a point and 1 for a comma, or ``None`` if nothing decides between them."""
        if self._decimal is not None:
            return ".,".index(self._decimal)
        # With thousands separators, the values under 1,000 would have no separator.
        if parsers.all_match(distinct, r"^[^,]*\.[^,]*$"):
            return 0
        return 1 if self._table.delimiter == ";" and parsers.all_match(distinct, ",") else None


def _infer_from_prefix(name: str, cells: pa.ChunkedArray) -> Column | None:
    """Return a column of free text or identifiers. Hashing all of its cells would take seconds."""
    prefix = parsers.clean_cells(cells[:_PREFIX_ROWS]).drop_null()
    distinct = prefix.unique()
    sample = distinct[:_SAMPLE_ROWS]
    if len(sample) < _SAMPLE_ROWS or parsers.looks_like_dates(sample):
        return None
    if not parsers.are_mostly_words(parsers.strip_common_unit(sample)):
        return None
    column = _create_string_column(name, cells, distinct, len(prefix))
    is_decided = column.type == "text" or len(distinct) >= _MIN_DISTINCT_FRACTION * _PREFIX_ROWS
    return column if is_decided else None


def _are_mistakes(values: np.ndarray, failure_counts: np.ndarray, counts: np.ndarray) -> bool:
    """Return True if the cells that failed to parse are mistakes, and not levels or codes.

    Each argument has one entry per distinct cell.
    """
    failure_count, parsed_fraction = failure_counts.sum(), 1 - failure_counts.sum() / counts.sum()
    if parsed_fraction <= 0.5:
        return False
    if failure_count == 1 or not has_only_integers(values):
        return True
    return parsed_fraction >= _MIN_PARSED_FRACTION and len(counts) > _MAX_LEVEL_COUNT


def _create_number_column(name: str, cells: Any, values: np.ndarray) -> Column:
    if values.dtype.kind == "f" and np.isnan(values[0]) and np.isnan(values).all():
        return Column(name, cells, "empty")
    is_identifier = False
    if _ID_SUFFIX_NAME.fullmatch(name.strip()):
        is_identifier = has_only_integers(values)
    elif _is_key_name(name) and has_only_integers(values):
        is_identifier = len(np.unique(values)) == len(values) >= _MIN_IDENTIFIER_COUNT
    return Column(name, cells, "number", values, is_identifier=is_identifier)


def _is_key_name(name: str) -> bool:
    return bool(_KEY_NAME.fullmatch(normalize_text(name)))


def _create_string_column(name: str, cells: Any, distinct: pa.Array, cell_count: int) -> Column:
    """Return free text, an identifier or a category, given the non-missing cells."""
    key, is_mostly_distinct = normalize_text(name), 2 * len(distinct) > cell_count
    is_free_text = _is_free_text(distinct[:_SAMPLE_ROWS].to_pylist())
    # The "body" of a car is a category, and that of a message is text.
    has_text_name = key in TEXT_NAMES and (key != "body" or is_mostly_distinct or is_free_text)
    has_many = is_mostly_distinct and len(distinct) >= _MIN_IDENTIFIER_COUNT
    if has_text_name or (is_free_text and is_mostly_distinct):
        return Column(name, cells, "text", is_identifier=_is_key_name(name))
    is_identifier = has_many or bool(_ID_SUFFIX_NAME.fullmatch(name.strip()))
    return Column(name, cells, "category", is_identifier=is_identifier)


def _is_free_text(texts: list[str]) -> bool:
    words = [word for text in texts for word in text.split()]
    ideograph_count = len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", "".join(texts)))
    has_names = sum(word[0].islower() for word in words) * _MAX_NAME_WORDS < len(words)
    min_word_count = _MAX_NAME_WORDS if has_names else _MIN_TEXT_WORDS
    return max(len(words) / min_word_count, ideograph_count / _MIN_TEXT_CHARACTERS) >= len(texts)


def _infer_object_type(cells: Any) -> str:
    """Return the type of a column of lists, structs, bytes or Python objects."""
    element_type = getattr(getattr(cells, "type", None), "value_type", None)
    if element_type is not None and _is_string(element_type):
        elements = pc.list_flatten(cells[:1]).to_pylist()
        return "vector" if parsers.are_vectors([f"[{' '.join(map(str, elements))}]"]) else "other"
    if element_type is not None:
        is_numeric = pa.types.is_integer(element_type) or pa.types.is_floating(element_type)
        return "vector" if is_numeric or pa.types.is_boolean(element_type) else "other"
    return infer_media_modality(_to_objects(cells[:1])[0]) or "other"


def _to_objects(cells: Any) -> list[Any]:
    return cells if isinstance(cells, list) else cells.to_pylist()
