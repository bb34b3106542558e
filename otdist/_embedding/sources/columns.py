"""Selection of the data columns and the label column of a table or of a record."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from otdist._data.labels import normalize_text
from otdist._data.validation import format_names

#: A column's name, or its position from 0.
ColumnKey = str | int

#: The types of the columns that can be features together. Any other column is the data by itself.
MEASUREMENT_TYPES = {"number", "boolean", "date", "category", "empty"}
TEXT_NAMES = {"text", "sentence", "content", "review", "body", "document"}

_FEATURE_NAMES = {"x", "features", "input", "embedding", "embeddings"}
_DATA_NAMES = TEXT_NAMES | _FEATURE_NAMES | {"image", "img", "pixel_values", "audio"}
_LABEL_NAMES = {"label", "labels", "class", "target", "category", "y"}
_LABEL_INDEX_NAME = re.compile(r"(label|class|target)[ _]?(id|idx|index)")
_ID_NAME = re.compile(
    r"|idx|index|row|unnamed: \d+|__index_level_\d+__|(.*[\W_])?(id|uuid|guid)|id[\W_]\D.*"
)


@dataclass(frozen=True)
class ColumnSelection:
    """The options of ``embed`` that apply to tables. ``label=False`` requests no labels."""

    data: ColumnKey | Sequence[ColumnKey] | None = None
    label: ColumnKey | bool | None = None
    excluded: ColumnKey | Sequence[ColumnKey] | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None

    def has_name(self, name: str) -> bool:
        """Return True if an option refers to a column by this name."""
        keys = (key for option in (self.data, self.label, self.excluded) for key in as_keys(option))
        return any(isinstance(key, str) and _is_same_name(key, name) for key in keys)

    def find_data(self, names: Sequence[str]) -> list[str]:
        return [_find_column(key, names, "column") for key in as_keys(self.data)]

    def find_excluded(self, names: Sequence[str]) -> list[str]:
        """Return the excluded names. The others may be columns of another input of the call."""
        return [name for key in as_keys(self.excluded) for name in match_columns(key, names)]

    def resolve(
        self,
        types: Mapping[str, str],
        modality: str | None = None,
        identifiers: Collection[str] = (),
    ) -> tuple[list[str], str | None]:
        """Return the names of the data columns and of the label column.

        Args:
            types: The type of each column, in the table's order.
            modality: The modality that the encoder accepts, if it is known.
            identifiers: The columns whose values are identifiers, whatever their names.
        """
        data, excluded = self.find_data(list(types)), self.find_excluded(list(types))
        label = self._resolve_label(types, {*data, *excluded})
        if data:
            return [name for name in data if name not in excluded] or data, label
        candidates = {
            name: column_type
            for name, column_type in types.items()
            if name not in (label, *excluded) and not is_id_name(name, column_type)
        }
        if chosen := _choose_data(candidates, modality, identifiers):
            return chosen, label
        others = [name for name in candidates if types[name] not in MEASUREMENT_TYPES]
        raise ValueError(
            "the data columns are ambiguous; choose with column= (--column) and label_column= "
            f"(--label-column) from {format_names(types)}"
            + (
                f", or leave out {format_names(others)} with exclude_columns= (--exclude-columns)"
                if 0 < len(others) < len(candidates)
                else ""
            )
        )

    def _resolve_label(self, types: Mapping[str, str], unavailable: set[str]) -> str | None:
        if keys := as_keys(self.label):
            return _find_column(keys[0], list(types), "label_column")
        names = {name: normalize_text(name) for name in types if name not in unavailable}
        matches = [name for name, key in names.items() if key in _LABEL_NAMES]
        if any(_is_same_name(name, "x") and types[name] == "number" for name in types):
            matches = [name for name in matches if names[name] != "y"]  # y is a coordinate.
        matches = matches or [name for name in names if _LABEL_INDEX_NAME.fullmatch(names[name])]
        if self.label is False or not matches:
            return None
        preferred = [name for name in matches if names[name] == "label"] or matches
        if len(preferred) > 1:
            raise ValueError(
                f"{format_names(matches)} could each be the label; choose with label_column= "
                "(--label-column)"
            )
        return preferred[0]


def _choose_data(
    types: Mapping[str, str], modality: str | None, identifiers: Collection[str]
) -> list[str]:
    """Return the data columns among those of ``types``, or none if they are ambiguous."""
    non_empty = [name for name in types if types[name] != "empty"]
    usable = [name for name in non_empty if name not in identifiers]
    items = [name for name in usable if types[name] not in MEASUREMENT_TYPES]
    accepted = [name for name in non_empty if types[name] == modality]
    for names in (accepted, items):
        recognized = [name for name in names if normalize_text(name) in _DATA_NAMES]
        if len(recognized) == 1:
            return recognized
        if len(names) == 1 and (names is accepted or len(usable) == 1):
            return names
    if usable and not items:
        return [name for name in types if name not in identifiers]
    strings = [name for name in non_empty if types[name] != "number"]
    return strings if len(strings) == 1 and not usable else []


def is_id_name(name: str, column_type: str) -> bool:
    """Return True for a name such as ``id`` or ``customer_id``, unless the cells are media."""
    return column_type not in ("image", "audio") and bool(_ID_NAME.fullmatch(normalize_text(name)))


def is_known_name(name: str) -> bool:
    return normalize_text(name) in _DATA_NAMES | _LABEL_NAMES or is_id_name(name, "text")


def as_keys(option: ColumnKey | Sequence[ColumnKey] | None) -> list[ColumnKey]:
    if option is None or isinstance(option, bool):
        return []
    return [option] if isinstance(option, str) or not hasattr(option, "__iter__") else list(option)


def match_columns(key: ColumnKey, names: Sequence[str]) -> list[str]:
    """Return the names that match ``key`` exactly, or else loosely, or else by position."""
    text = str(key)
    matches = [text] if text in names else [name for name in names if _is_same_name(name, text)]
    is_position = re.fullmatch(r"-?\d+", text) and -len(names) <= int(text) < len(names)
    return matches or ([names[int(text)]] if is_position else [])


def _is_same_name(left: str, right: str) -> bool:
    return normalize_text(left) == normalize_text(right)


def _find_column(key: ColumnKey, names: Sequence[str], option: str) -> str:
    if len(matches := match_columns(key, names)) != 1:
        raise ValueError(f"{option} is {key!r}, but the columns are {format_names(names)}")
    return matches[0]
