"""CSV and TSV files, and text files of numbers: the dialect, and the cells as text."""

import csv
import itertools
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from otdist._embedding.sources.columns import ColumnSelection, is_known_name
from otdist._embedding.sources.tables.header import find_header
from otdist._embedding.sources.tables.table import (
    MAX_IN_MEMORY_BYTES,
    MAX_LINE_BYTES,
    Table,
    decompress_file,
    store_batches,
    translate_table_errors,
)

# The dialect and the header are detected from this many lines, which allows for a title block.
_HEAD_LINES = 100
# Cells per batch of Python's reader, which bounds the memory that its strings take.
_BATCH_CELLS = 1 << 20
# A row of only such cells is blank, a rule under the header, or the fence of a code block.
_BLANK_CELL = r"\s*(-*|```)\s*"
_NUMBER = r"[-+]?((\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)"


class _Dialect(NamedTuple):
    delimiter: str
    quote: str | None = '"'
    escape: str | None = None
    #: Whether Arrow's reader applies. It cannot skip spaces before a cell.
    is_regular: bool = True


def read_delimited(path: Path, options: ColumnSelection) -> Table:
    """Read a CSV or TSV file. Every cell is text, or null if it is empty."""
    with decompress_file(path) as plain_path:
        delimiter = _detect_delimiter(_read_head_lines(plain_path), path)
        return _read_table(path, plain_path, _detect_quoting(plain_path, delimiter), options)


def read_number_lines(path: Path, options: ColumnSelection) -> Table | None:
    """Read a text file of numbers, as ``numpy.savetxt`` writes. Return ``None`` for other text."""
    with translate_table_errors(path), decompress_file(path) as plain_path:
        lines = [line.strip() for line in _read_head_lines(plain_path) if line.strip()]
        body = list(itertools.dropwhile(lambda line: line.startswith("#"), lines))
        body = body[1:] if len(body) > 2 else body  # The first line may be a header.
        if not body or not all(map(_is_line_of_numbers, body)):
            return None
        delimiter = next((each for each in "\t;" if each in body[0]), None)
        delimiter = delimiter or ("," if re.search(r", |^\S*,\S*$", body[0]) else " ")
        dialect = _Dialect(delimiter, is_regular=delimiter != " ")
        return _read_table(path, plain_path, dialect, options)


def _is_line_of_numbers(line: str) -> bool:
    cells = re.split(r"[,;\s]+", line.rstrip(",;"))
    return all(re.fullmatch(_NUMBER, cell, re.IGNORECASE) for cell in cells)


def _read_head_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig") as file:
        return [file.readline(MAX_LINE_BYTES) for _ in range(_HEAD_LINES)]


def _detect_delimiter(head_lines: list[str], path: Path) -> str:
    """Return the delimiter that splits the most lines into equally many cells."""
    # An unpaired quote is text, or starts a cell that continues after these lines.
    text = re.sub(r'(?<![^\n\t;|, ])"[^"]*(?:""[^"]*)*"(?![^\n\t;|, ])', "_", "".join(head_lines))
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        raise ValueError("the table has no rows")
    if match := re.fullmatch(r"sep=(.)", lines[0]):  # Excel's declaration.
        return match[1]
    if lines[0].isidentifier() and all(re.fullmatch(r"-?\d+,\d+", line) for line in lines[1:]):
        return ";"  # One column with decimal commas.
    default = "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","

    def count_regular_lines(delimiter: str) -> int:
        """Return the most lines with one nonzero count of ``delimiter``, or 0 if it is rare."""
        counts = [count for line in lines if (count := line.count(delimiter))]
        return max(map(counts.count, set(counts))) if 2 * len(counts) > len(lines) else 0

    # In a tie, commas are decimal commas or punctuation, so they come last.
    delimiter = max("\t;|,", key=count_regular_lines)
    line_count = count_regular_lines(delimiter)
    # A delimiter that the header lacks is part of the cells, unless that line is a title.
    is_in_cells = delimiter not in lines[0] and (
        count_regular_lines(default) > 0 if default in lines[0] else is_known_name(lines[0])
    )
    return default if is_in_cells or not line_count else delimiter


def _detect_quoting(path: Path, delimiter: str) -> _Dialect:
    """Return a dialect in which every cell that starts with a quote ends at its closing quote."""
    with pa.memory_map(str(path)) as file:
        buffer = file.read_buffer()
    offsets = pa.array([3 if buffer[:3] == b"\xef\xbb\xbf" else 0, buffer.size], pa.int64())
    content = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets.buffers()[1], buffer])

    def matches(pattern: str) -> bool:
        return pc.match_substring_regex(content, pattern)[0].as_py()

    if not matches('"'):
        return _Dialect(delimiter)
    separator = rf"\x{ord(delimiter):02x}\r\n"

    def has_quoting(quoted_cell: str) -> bool:
        cell = rf'({quoted_cell}| *([^" {separator}][^{separator}]*)?) *'
        return matches(rf"(?s)\A({cell}[{separator}])*{cell}\z")

    # Two stray quotes would enclose the rows between them, so a TSV file's own lines come first.
    if delimiter == "\t" and not has_quoting(r' *"([^"\t\r\n]|"")*"') and _has_equal_lines(path):
        return _Dialect(delimiter, None)
    for is_regular, escape in itertools.product((True, False), (None, "\\")):
        quoted_cell = r'"([^"\\]|\\.)*"' if escape else r'"([^"]|"")*"'
        if has_quoting(quoted_cell if is_regular else f" *{quoted_cell}"):
            return _Dialect(delimiter, '"', escape, is_regular)
    if delimiter == "\t":  # The TSV standard has no quoting.
        return _Dialect(delimiter, None)
    raise ValueError(
        "the quoting is ambiguous, because a cell starts with a quote but does not end with one; "
        "enclose such a cell in quotes, and double the quotes inside it"
    )


def _has_equal_lines(path: Path) -> bool:
    """Return True if all the lines from the first one with a tab have the same number of tabs."""
    with path.open(encoding="utf-8") as file:
        counts = (line.count("\t") for line in file if line.strip())
        return len(set(itertools.dropwhile(lambda count: not count, counts))) == 1


def _read_table(path: Path, plain_path: Path, dialect: _Dialect, options: ColumnSelection) -> Table:
    with closing(_read_rows(plain_path, dialect)) as rows:
        head = list(itertools.islice(rows, _HEAD_LINES))
    if not head:
        raise ValueError("the table has no rows")
    names, data_start = find_header([[cell.strip() for cell in row] for row, _ in head], options)
    if data_start == len(head):
        raise ValueError("the table has no rows")
    skipped_lines = head[data_start - 1][1] if data_start else 0
    width = len(head[data_start][0])
    cells = _read_regular_cells(plain_path, dialect, skipped_lines, width)
    if cells is None:
        cells = _read_ragged_cells(plain_path, dialect, data_start, names is not None)
    cells = _drop_rows(cells, [_BLANK_CELL] * cells.num_columns)
    has_header = names is not None
    if names is None:
        names = [f"column{index}" for index in range(cells.num_columns)]
    else:  # Concatenated files repeat their header.
        names += [""] * (cells.num_columns - len(names))
        if any(name.isidentifier() for name in names) and len(names) > 1:
            cells = _drop_rows(cells, [rf"\x{{feff}}?\s*{_escape(name)}\s*" for name in names])
    empty_column = pa.chunked_array([pa.nulls(len(cells), pa.string())])
    columns = cells.columns + [empty_column] * (len(names) - cells.num_columns)
    return Table(str(path), names, columns, [path], path.parent, dialect.delimiter, has_header)


def _escape(text: str) -> str:
    """Return an RE2 pattern that matches ``text`` literally."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _read_rows(path: Path, dialect: _Dialect) -> Generator[tuple[list[str], int], None, None]:
    """Yield the cells of each non-blank row, with the number of lines up to its end."""
    previous_limit = csv.field_size_limit(MAX_LINE_BYTES)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                map(str.strip, file) if dialect.delimiter == " " else file,
                delimiter=dialect.delimiter,
                quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
                escapechar=dialect.escape,
                skipinitialspace=not dialect.is_regular,
            )
            for row in reader:
                if not all(re.fullmatch(_BLANK_CELL, cell) for cell in row):
                    yield row, reader.line_num
    except csv.Error as error:
        raise ValueError(f"{error}; the maximum line size is {MAX_LINE_BYTES:,} bytes") from error
    finally:
        csv.field_size_limit(previous_limit)


def _create_schema(width: int) -> pa.Schema:
    return pa.schema([(str(index), pa.string()) for index in range(width)])


def _read_regular_cells(
    path: Path, dialect: _Dialect, skipped_lines: int, width: int
) -> pa.Table | None:
    """Read with Arrow. Return ``None`` unless every row has ``width`` valid cells."""
    if not dialect.is_regular:
        return None
    schema, size = _create_schema(width), path.stat().st_size
    options = (
        pa.csv.ReadOptions(
            column_names=schema.names, skip_rows=skipped_lines, block_size=MAX_LINE_BYTES
        ),
        pa.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            escape_char=dialect.escape or False,
            newlines_in_values=True,
        ),
        pa.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True),
    )
    try:
        with pa.memory_map(str(path)) as file:
            if size <= MAX_IN_MEMORY_BYTES:  # Only this reader parses in parallel.
                return pa.csv.read_csv(file, *options)
            return store_batches(pa.csv.open_csv(file, *options), schema, size)
    except pa.ArrowInvalid:
        return None


def _read_ragged_cells(
    path: Path, dialect: _Dialect, data_start: int, has_header: bool
) -> pa.Table:
    """Read with Python's reader, and pad every row to the length of the longest."""

    def read_data_rows() -> Iterator[list[str]]:
        return (row for row, _ in itertools.islice(_read_rows(path, dialect), data_start, None))

    lengths = np.fromiter(map(len, read_data_rows()), np.int32)
    if not has_header and len(irregular := np.flatnonzero(lengths != lengths[0])):
        raise ValueError(
            f"row {irregular[0]} has {lengths[irregular[0]]} cells but row 0 has {lengths[0]}; add "
            "a header, or quote text that contains the delimiter"
        )
    if len(lengths) > 1 and lengths[-1] < lengths[:-1].min() and not _ends_line(path):
        raise ValueError(f"the file is truncated: its last row has only {lengths[-1]} cells")
    schema, rows = _create_schema(lengths.max()), read_data_rows()

    def read_batches() -> Iterator[pa.RecordBatch]:
        while batch := list(itertools.islice(rows, 1 + _BATCH_CELLS // len(schema))):
            columns = itertools.zip_longest(schema.names, *batch)
            yield pa.record_batch([[cell or None for cell in each[1:]] for each in columns], schema)

    return store_batches(read_batches(), schema, path.stat().st_size)


def _ends_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() in b"\r\n"


def _drop_rows(cells: pa.Table, patterns: list[str]) -> pa.Table:
    """Return the rows other than those in which each cell matches its column's pattern."""
    is_dropped = None
    for column, pattern in zip(cells.columns, patterns, strict=False):
        is_match = pc.match_substring_regex(column.fill_null(""), f"^{pattern}$")
        is_dropped = is_match if is_dropped is None else pc.and_(is_dropped, is_match)
        if not pc.any(is_dropped).as_py():
            return cells
    return cells.filter(pc.invert(is_dropped))
