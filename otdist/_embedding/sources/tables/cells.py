"""Parsing of text cells as numbers, dates and vectors. A cell that is none of them gives null."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from otdist._embedding.sources.tables.table import connect_duckdb

#: Text that is a missing value in any column. These are the defaults of pandas and R.
MISSING_TEXTS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}
#: Lowercase text that is a missing value among numbers, booleans and dates.
MISSING_NUMBERS = {text.lower() for text in MISSING_TEXTS} | {
    *("?", "-", "--", "–", "—", ".", "..", "-nan", "nat", "n.a.", "\\n", "missing"),
    *("#div/0!", "#value!", "#ref!", "#num!"),
}

_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SECONDS_PER_DAY = 86_400
_UNIT_SUFFIX = re.compile(r"(?<=\d)\s?(°|[^\W\d])[^\d\s]{0,5}$")
_CURRENCY_OR_PERCENT = r"^([-+]?)[$€£¥₹] ?| ?[$€£¥₹%]$"
_THOUSANDS_SEPARATORS = {".": ", '’", ",": ". '’"}
_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_DATE_LIKE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d$|\d\d?[-/.]\d\d?[-/.]\d\d"
    r"|\d\d?[- ][a-z]{3,9},?[- ]\d\d|[a-z]{3,9} \d\d?,? \d{4})"
)
_DURATION = r"^(-?\d+ days?,?)? ?(\d+:\d\d(:\d\d(\.\d+)?)?)?$"
_TIME_FORMATS = "", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"
# Each two-digit year comes first, because %Y would read 24 as the year 24.
_DAY_FIRST_FORMATS = "%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"
_MONTH_FIRST_FORMATS = "%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"
_UNAMBIGUOUS_FORMATS = (
    *("%d.%m.%y", "%d.%m.%Y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d-%b-%y", "%d-%b-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
# What Python, NumPy, torch and PostgreSQL print around the elements of a vector.
_VECTOR_DECORATION = r"dtype=[\w.]+|(np\.\w+|array|tensor)\(|[\[\](){}]"
# An interval such as (0, 5] has unlike brackets.
_BRACKETED_CELL = re.compile(r"(?=.*\d)(\[.*\]|\{.*\}|(array|tensor)?\(.*\))", re.DOTALL)
# Fewer integers without brackets could be a phone number or a number with thousands separators.
_MIN_BARE_VECTOR_LENGTH = 5


def match_cells(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern, ignore_case=True)


def all_match(cells: Any, pattern: str) -> bool:
    """Return True if there are non-null cells, and all of them match ``pattern``."""
    return bool(pc.all(match_cells(cells, pattern)).as_py())


def clean_cells(cells: Any) -> Any:
    """Return trimmed cells, with null for each of ``MISSING_NUMBERS``."""
    trimmed = pc.utf8_trim_whitespace(cells)
    is_missing = pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING_NUMBERS, cells.type))
    return pc.if_else(is_missing, pa.scalar(None, cells.type), trimmed)


def to_floats(cells: Any) -> np.ndarray:
    """Return an Arrow array as float64, with NaN for null."""
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def parse_booleans(cells: Any) -> np.ndarray | None:
    """Return 0, 1 or NaN for each cell, if all of them are booleans or ``MISSING_TEXTS``."""
    values = []
    for cell in cells:
        text = (cell.as_py() or "").strip()
        if text not in MISSING_TEXTS and text.lower() not in _BOOLEANS:
            return None
        values.append(_BOOLEANS.get(text.lower(), np.nan))
    return np.array(values)


def cast_numbers(cells: Any, decimal: str | None) -> np.ndarray:
    """Return numbers that have no thousands separator and no unit, or raise ``ArrowInvalid``."""
    if decimal == ",":  # A point is then a thousands separator, which must fail the cast.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return to_floats(cells)


def strip_common_unit(cells: Any) -> Any:
    """Return clean cells without a unit such as ``kg``, if every one of them ends in it."""
    match = _UNIT_SUFFIX.search(cells.drop_null()[0].as_py())
    if match is None or not pc.all(pc.ends_with(cells, match[0])).as_py():
        return cells
    return pc.utf8_slice_codeunits(cells, 0, -len(match[0]))


def _get_number_pattern(decimal: str) -> str:
    grouped = "|".join(rf"[1-9]\d{{0,2}}([{s}]\d{{3}})+" for s in _THOUSANDS_SEPARATORS[decimal])
    return rf"^[-+]?(((\d+|{grouped})([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf(inity)?)$"


def _normalize_numbers(cells: Any) -> Any:
    """Return cells without currency and percent signs, and with ASCII digits, spaces and signs."""
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    return pc.replace_substring_regex(cells, _CURRENCY_OR_PERCENT, r"\1")


def parse_numbers(cells: Any, decimal: str) -> np.ndarray:
    """Return the values of clean cells, given the decimal separator."""
    cells = _normalize_numbers(cells)
    cells = pc.if_else(match_cells(cells, _get_number_pattern(decimal)), cells, None)
    cells = pc.replace_substring_regex(cells, f"[{_THOUSANDS_SEPARATORS[decimal]}]", "")
    return to_floats(pc.replace_substring(cells, ",", "."))


def detect_decimal_separators(cells: Any) -> set[str]:
    """Return each decimal separator that some clean cell requires, as ``1,5`` does a comma."""
    cells = _normalize_numbers(cells)
    point, comma = (match_cells(cells, _get_number_pattern(decimal)) for decimal in ".,")
    required = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
    return {decimal for decimal, is_required in required.items() if pc.any(is_required).as_py()}


def parse_iso_dates(cells: Any) -> np.ndarray | None:
    """Return days since 1970 if all cells are in ISO 8601, all with or all without a time zone."""
    for time_zone in (None, "UTC") if all_match(cells[:1], _ISO_DATE) else ():
        try:
            return convert_times(cells.cast(pa.timestamp("us", time_zone)))
        except pa.ArrowInvalid:
            continue
    return None


def convert_times(cells: Any) -> np.ndarray:
    """Return Arrow dates and timestamps as days since 1970, and times and durations as seconds."""
    is_date = pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type)
    if pa.types.is_date32(cells.type):
        return to_floats(cells.cast(pa.int32()))
    ticks_per_second = 1000 ** ["s", "ms", "us", "ns"].index(getattr(cells.type, "unit", "ms"))
    ticks = to_floats(cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64()))
    return ticks / ticks_per_second / (_SECONDS_PER_DAY if is_date else 1)


def looks_like_dates(cells: Any) -> bool:
    return (pc.mean(match_cells(cells, _DATE_LIKE)).as_py() or 0) > 0.5


def are_mostly_words(cells: Any) -> bool:
    """Return True if most cells have a letter that is not part of a number or a duration."""
    cells = pc.replace_substring_regex(cells, " days?", "")
    return (pc.mean(match_cells(cells, r"[^\PLe]")).as_py() or 0) > 0.5


def parse_dates(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return days since 1970, as read with the day first and as read with the month first."""
    formats = [
        [date + time for time in _TIME_FORMATS for date in (*dates, *_UNAMBIGUOUS_FORMATS)]
        for dates in (_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS)
    ]
    iso = f"CASE WHEN regexp_matches(cell, '{_ISO_DATE}') THEN TRY_CAST(cell AS TIMESTAMPTZ) END"
    readings = [f"coalesce(epoch({iso}), epoch(try_strptime(cell, {each})))" for each in formats]
    day_first, month_first = _evaluate_sql(cells, readings)
    return day_first / _SECONDS_PER_DAY, month_first / _SECONDS_PER_DAY


def parse_durations(cells: Any) -> np.ndarray | None:
    """Return seconds if all cells are times of day or durations, such as ``1 days 02:30:00``."""
    if not (all_match(cells.drop_null()[:1], _DURATION) and all_match(cells, _DURATION)):
        return None
    return _evaluate_sql(cells, ["epoch(TRY_CAST(replace(cell, ',', '') AS INTERVAL))"])[0]


def _evaluate_sql(cells: Any, expressions: list[str]) -> list[np.ndarray]:
    with connect_duckdb() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        rows = connection.from_arrow(pa.table({"cell": cells})).project(", ".join(expressions))
        return list(map(to_floats, rows.to_arrow_table().columns))


def split_vectors(cells: Any) -> Any:
    """Return vectors written as text, such as ``[1, 2]`` or ``1 2``, as lists of text."""
    cells = pc.replace_substring_regex(cells, _VECTOR_DECORATION, " ")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", " "), ";", " ")
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(cells))


def are_vectors(texts: list[str]) -> bool:
    """Return True if all of a sample of cells are vectors."""
    has_brackets = all(map(_BRACKETED_CELL.fullmatch, texts))
    if not has_brackets and not all(re.match(r"[-+.\de]+([ ;]|, ?)", text) for text in texts):
        return False
    vectors = split_vectors(pa.array(texts))
    if not all_match(vectors.flatten(), _get_number_pattern(".") + r"|^(\.\.\.|nan)$"):
        return False
    lengths = set(vectors.value_lengths().to_pylist())
    has_reals = any(text.count(".") > 1 for text in texts) and not any(
        re.fullmatch(_get_number_pattern(","), text) for text in texts
    )
    is_long = min(lengths) >= _MIN_BARE_VECTOR_LENGTH
    return has_brackets or (len(lengths) == 1 and (is_long or has_reals))
