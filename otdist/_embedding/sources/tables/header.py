"""Detection of the header and the first data row of a delimited file."""

import itertools
import re
import statistics

from otdist._data.validation import format_names
from otdist._embedding.sources.columns import ColumnSelection, is_known_name
from otdist._embedding.sources.tables.cells import MISSING_NUMBERS

Rows = list[list[str]]

# A number, a date, a time or a vector, in any notation.
_VALUE = re.compile(r"\W*\d[\d\W_eETZ]*|true|false|[-+]?inf", re.IGNORECASE)
# Up to this many columns, a first row of 0, 1, 2 is as likely to be data as a pandas header.
_MAX_AMBIGUOUS_HEADER_COLUMNS = 3
# The columns at each end that are examined. More would slow the opening of a wide table.
_EXAMINED_COLUMNS = 16
# A cell with more words is a sentence, which is data unless the column below it is not text.
_MAX_NAME_WORDS = 4
_YEARS = range(1800, 2200)
# Years and wavelengths are at least this. A first row of smaller integers may well be data.
_MIN_NUMERIC_NAME = 100


def find_header(rows: Rows, options: ColumnSelection) -> tuple[list[str] | None, int]:
    """Return the column names, or ``None`` if there are none, and the index of the first data row.

    Args:
        rows: The first non-blank rows of the file, with stripped cells.
    """
    start = _skip_preamble(rows, options)
    first, body = rows[start], rows[start + 1 :]
    has_header = options.header
    if has_header is None:
        has_header = _is_header(first, body, options)
    if has_header:  # numpy.savetxt writes its header as a comment.
        return [first[0].removeprefix("# "), *first[1:]], start + 1
    # A name with empty cells beside it is a data row if the rows below also start with names.
    while start and len(rows[start - 1]) == len(first) and not _VALUE.fullmatch(first[0]):
        start -= 1
    return None, start


def _count_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _skip_preamble(rows: Rows, options: ColumnSelection) -> int:
    """Return the index of the first row after comments, titles and names of column groups."""
    width = statistics.median_high(map(len, rows))
    for index, row in enumerate(rows[:-1]):
        # In a column of text, "#" starts a hashtag.
        can_be_comment = len(row) != width or (width == 1 and _VALUE.fullmatch(rows[-1][0]))
        if row[0] == "sep=" or (row[0].startswith("#") and can_be_comment):
            continue
        is_name = is_known_name(row[0]) or options.has_name(row[0])
        is_title = width > 1 and not (any(row[1:]) or is_name or _VALUE.fullmatch(row[0]))
        is_preamble = is_title or _precedes_header(row, rows[index + 1 :], width)
        if options.header is False or not is_preamble:
            return index
    return len(rows) - 1


def _precedes_header(row: list[str], later_rows: Rows, width: int) -> bool:
    """Return True if the next row with more cells than ``row`` names the columns below it."""
    if _count_cells(row) >= width:
        return False
    for index, later in enumerate(later_rows):
        if _count_cells(later) > _count_cells(row):
            has_values = any(_VALUE.fullmatch(cell) for cell in later)
            columns = _pair_with_columns(later, later_rows[index + 1 :])
            return not has_values and any(itertools.starmap(_names_values, columns))
        if len(later) == width and _count_cells(later) * 2 > width:
            break
    return False


def _pair_with_columns(row: list[str], body: Rows) -> list[tuple[str, list[str]]]:
    """Return each non-missing cell of ``row`` with the non-missing cells below it."""
    indices = range(len(row))
    examined = sorted({*indices[:_EXAMINED_COLUMNS], *indices[-_EXAMINED_COLUMNS:]})
    pairs = []
    for index in examined:
        cells = [each[index] for each in body if index < len(each)]
        if row[index].lower() not in MISSING_NUMBERS:
            pairs.append((row[index], [c for c in cells if c.lower() not in MISSING_NUMBERS]))
    return pairs


def _has_values(cells: list[str]) -> bool:
    return 2 * sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > len(cells)


def _names_values(name: str, cells: list[str]) -> bool:
    return not _VALUE.fullmatch(name) and _has_values(cells)


def _is_header(first: list[str], body: Rows, options: ColumnSelection) -> bool:
    if _is_numbered_header(first, body):
        return True
    columns = _pair_with_columns(first, [row for row in body if row != first])
    names = [(name, cells) for name, cells in columns if not _VALUE.fullmatch(name)]
    if any(
        (is_known_name(name) or options.has_name(name)) and name not in cells
        for name, cells in names
    ):
        return True
    if name_count := sum(itertools.starmap(_names_values, names)):
        if name_count <= len(columns) - len(names):  # Numeric names, or a row with a bad cell.
            raise _create_ambiguity_error(first)
        return True
    if len(names) < len(columns) or any(name in cells for name, cells in names):
        return False
    if any(len(name.split()) > _MAX_NAME_WORDS for name, _ in names):
        return False
    # All cells are text. A header differs from categories, which repeat, and from sentences.
    for name, cells in names:
        word_count = statistics.median_high([len(cell.split()) for cell in cells] or [0])
        names_sentences = len(names) > 1 and word_count > _MAX_NAME_WORDS and name[-1].isalnum()
        has_repeats = 2 * len(set(cells)) <= len(cells)
        if has_repeats or names_sentences or (name.isidentifier() and word_count > 1):
            return True
    raise _create_ambiguity_error(first)


def _is_numbered_header(first: list[str], body: Rows) -> bool:
    """Return True for positions as pandas writes them, or evenly spaced years or wavelengths."""
    indices = [index for index, cell in enumerate(first) if _VALUE.fullmatch(cell)]
    if len(indices) < 2 or not all(first[index].isdecimal() for index in indices):
        return False
    numbers = [int(first[index]) for index in indices]
    steps = {right - left for left, right in itertools.pairwise(numbers)}
    if len(steps) > 1 or min(steps) <= 0:
        return False
    if not first[0]:  # The empty name of pandas' index.
        return True
    is_positions = numbers == list(range(len(numbers)))
    is_long = len(numbers) > _MAX_AMBIGUOUS_HEADER_COLUMNS
    if not (is_positions or is_long or all(number in _YEARS for number in numbers)):
        return False
    below = (row[i] for row in body for i in indices[:_EXAMINED_COLUMNS] if i < len(row))
    resembles_body = first[0].isdecimal() and all(cell.isdecimal() for cell in below if cell)
    if (is_positions and (is_long or not resembles_body)) or not first[0].isdecimal():
        return True
    if numbers[0] >= _MIN_NUMERIC_NAME and not resembles_body:
        return True
    if resembles_body and not is_positions and numbers[0] not in _YEARS:
        return False
    raise _create_ambiguity_error(first)


def _create_ambiguity_error(row: list[str]) -> ValueError:
    return ValueError(
        f"the first row, {format_names(row)}, may be a header or data; pass header=True "
        "(--header) or header=False (--no-header)"
    )
