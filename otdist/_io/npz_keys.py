"""The choice of the data, labels and weights among the arrays of an ``.npz`` file."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# The accepted keys of each array, in any letter case.
_ALIASES = {
    "x": ("x", "features", "embeddings", "images", "data"),
    "y": ("y", "labels", "label", "targets", "target"),
    "weights": ("weights", "weight", "w", "sample_weight"),
    "mu": ("mu", "mean"),
    "sigma": ("sigma", "covariance", "cov"),
}
_DATA_WORDS = {*_ALIASES["x"], "xs", "feature", "feats", "embedding", "image", "imgs", "inputs"}
_LABEL_WORDS = {*_ALIASES["y"], "ys", "class", "classes", "gt"}
_ID_WORDS = {"id", "ids", "idx", "index", "indices", "names", "filenames", "files", "paths"}


@dataclass(frozen=True)
class KeyMatcher:
    """Chooses by name where it can, and otherwise by shape.

    Attributes:
        headers: The shape and dtype of each array.
        read: Returns the array with a key.
    """

    headers: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]
    read: Callable[[str], np.ndarray]

    def match(self, column: Any, label_column: Any) -> dict[str, str]:
        """Map ``x`` and any of ``y`` and ``weights``, or else ``mu`` and ``sigma``, to keys.

        Args:
            column: The key or position of the data, or ``None`` to infer it.
            label_column: The same for the labels, or ``False`` for none.
        """
        label = None if isinstance(label_column, bool) else self._find(label_column, "label_column")
        keys = [key for key in self.headers if key != label]
        if not (data := self._find(column, "column") or _find_alias("x", keys)):
            if (mean := _find_alias("mu", keys)) and (covariance := _find_alias("sigma", keys)):
                return {"mu": mean, "sigma": covariance}
            data = self._infer_data_key(keys)
        others = [key for key in keys if key != data]
        # Beside x and x_test, the arrays y and weights belong to x.
        is_main = data.lower() in _ALIASES["x"] or not any(map(self._is_other_split(data), others))
        if label is None and label_column is not False:
            label = (_find_alias("y", others) if is_main else None) or self._infer_label_key(
                data, others
            )
        weights = _find_alias("weights", others) if is_main else None
        return {name: key for name, key in (("x", data), ("y", label), ("weights", weights)) if key}

    def _find(self, requested: Any, option: str) -> str | None:
        if isinstance(requested, list | tuple) and len(requested) == 1:
            (requested,) = requested
        if requested is None:
            return None
        keys = list(self.headers)
        matches = [key for key in keys if key == requested]
        matches = matches or [key for key in keys if key.lower() == str(requested).lower()]
        matches = matches or [key for index, key in enumerate(keys) if str(index) == str(requested)]
        if len(matches) != 1:
            raise ValueError(f"{option} is {requested!r}, but must be one of {', '.join(keys)}")
        return matches[0]

    def _count_columns(self, key: str) -> int:
        return math.prod(self.headers[key][0][1:])

    def _is_other_split(self, data: str) -> Callable[[str], bool]:
        """Return a test for the keys that hold other rows than ``data``, as x does for x_test."""
        qualifiers = _split_words(data) - _DATA_WORDS
        has_data_word = qualifiers != _split_words(data)
        return lambda key: (
            has_data_word
            and bool(_split_words(key) & _DATA_WORDS)
            and _split_words(key) - _DATA_WORDS != qualifiers
        )

    def _infer_data_key(self, keys: list[str]) -> str:
        keys = [key for key in keys if key.lower() not in _ALIASES["y"] + _ALIASES["sigma"]]
        matrices = [key for key in keys if self._count_columns(key) > 1]
        candidates = matrices or [key for key in keys if self.headers[key][0]]
        if len(candidates) == 1:
            shape = self.headers[candidates[0]][0]
            # A square matrix beside a real vector may be a covariance and its mean.
            vectors = [key for key in keys if self.headers[key][0] * 2 == shape]
            if all(_is_discrete(self.read(key)) for key in vectors):
                return candidates[0]
        raise ValueError(
            f"the file contains {', '.join(self.headers) or 'no arrays'}; expected x (and "
            "optionally y), or mu and sigma; choose the data with column= (--column)"
        )

    def _infer_label_key(self, data: str, others: list[str]) -> str | None:
        length, qualifiers = self.headers[data][0][:1], _split_words(data) - _DATA_WORDS
        vectors = [
            key
            for key in others
            if self.headers[key][0][:1] == length and self._count_columns(key) == 1
        ]
        named = [key for key in vectors if _split_words(key) & _LABEL_WORDS]
        candidates = [key for key in named if _split_words(key) - _LABEL_WORDS == qualifiers]
        if not any(map(self._is_other_split(data), others)):
            candidates = candidates or named
            if not candidates and data.lower() not in _ALIASES["x"]:
                candidates = [key for key in vectors if self._may_be_labels(key)]
        if len(candidates) > 1:
            raise ValueError(
                f"{' and '.join(candidates)} could each be the labels; choose with label_column= "
                "(--label-column)"
            )
        return candidates[0] if candidates and _is_discrete(self.read(candidates[0])) else None

    def _may_be_labels(self, key: str) -> bool:
        is_pickled = self.headers[key][1].hasobject
        if is_pickled or _split_words(key) & _ID_WORDS or key.lower() in _ALIASES["weights"]:
            return False
        values = self.read(key)
        return _is_discrete(values) and (key == "arr_1" or len(np.unique(values)) < len(values))


def _find_alias(name: str, keys: Collection[str]) -> str | None:
    matches = [key for key in keys if key.lower() == name]
    matches = matches or [key for key in keys if key.lower() in _ALIASES[name]]
    if len(matches) > 1:
        option = {
            "x": ", or pass column= (--column)",
            "y": ", or pass label_column= (--label-column)",
        }
        raise ValueError(
            f"{' and '.join(matches)} could each be {name}; name one {name}{option.get(name, '')}"
        )
    return matches[0] if matches else None


def _split_words(key: str) -> set[str]:
    """Split at punctuation, digits and capitals, so that trainX, xtrain and X_train are equal."""
    return {
        word.lower() for word in re.findall(r"^[XYxy](?=t[re]|val)|[A-Z]?[a-z]+|[A-Z]+|\d+", key)
    }


def _is_discrete(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.round(values)))
