"""Inference of the directory level that names the classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

_SPLIT_WORDS = r"train(?:ing|val)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|holdout"
# These words name a split only beside one of the words above.
_OTHER_SPLIT_WORDS = r"extra|unlabell?ed|unsup|pred|query|gallery"
_SPLIT_NAME = re.compile(rf"({_SPLIT_WORDS})[-_ ]?(set|data|split|images|imgs|[\d_-]*)")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_SPLIT_WORDS}|{_OTHER_SPLIT_WORDS})(?![a-z])")
_SHARD_NAME = re.compile(
    r"(.*[-_ ])?(shard|part|chunk|batch|fold|split)[-_ ]?\d+([-_]of[-_]\d+)?"
    r"|(images|imgs|data|audio)[-_ ]?\d+"
)
_WRAPPER_NAME = re.compile(r"images|imgs?|jpegimages|wavs?")
# Class numbers are often padded to 3 digits, and shard numbers usually to more.
_MAX_CLASS_DIGITS = 3
# A shard that is named after its first file has a multiple of this number as its name.
_SHARD_STRIDE = 100
# Kept as it is, because saved files contain it.
_OUTSIDE_NOTE = "outside the class folders, so no labels are used"


def infer_labels(
    paths: Sequence[str], level: int | None
) -> tuple[list[str] | None, dict[str, int]]:
    """Return the class of each file, or ``None`` if there are no classes, and notes.

    Args:
        paths: Sorted, and relative to the dataset's root.
        level: The depth of the class directories. By default, the first that is not a wrapper,
            a split or a shard.
    """
    directories = [path.split("/")[:-1] for path in paths]
    if level is not None:
        for path, parts in zip(paths, directories, strict=True):
            if not -len(parts) <= level < len(parts):
                raise ValueError(f"label_column is {level}, but {path} has no such directory level")
        return [parts[level] for parts in directories], {}
    notes: dict[str, int] = {}
    for level in range(max(map(len, directories))):
        if outside_count := sum(len(parts) == level for parts in directories):
            return None, notes | {_OUTSIDE_NOTE: outside_count}
        labels = [parts[level] for parts in directories]
        if len(names := set(labels)) == 1:
            continue
        if not _are_partitions(names, level) and not _are_numbered_shards(paths, labels, level):
            return labels, notes
        notes[f"directories combined at level {level}"] = len(names)
    return None, notes


def _are_partitions(names: Collection[str], level: int) -> bool:
    """Return True if the names are those of splits, shards or wrappers."""
    lowercase = [name.lower() for name in names]
    splits = [name for name in lowercase if _SPLIT_NAME.fullmatch(name)]
    others = [
        name for name in lowercase if _SHARD_NAME.fullmatch(name) or _WRAPPER_NAME.fullmatch(name)
    ]
    if len({*splits, *others}) == len(set(lowercase)):
        return True
    # Different split words distinguish seg_train and seg_test from bullet_train and toy_train.
    words = {match and match[0] for match in map(_SPLIT_WORD.search, lowercase)}
    if None not in words and len(words) > 1:
        return True
    # A single class may be called "train", or "spare_part_2".
    if len(splits) + len(others) > 1 or any(map(_WRAPPER_NAME.fullmatch, others)):
        raise _create_ambiguity_error([*splits, *others], names, level)
    return False


def _are_numbered_shards(paths: Sequence[str], labels: list[str], level: int) -> bool:
    """Return True if names such as 00000 and 00001 number shards, and False if classes."""
    sizes = Counter(labels)
    names = sorted(sizes)
    if not all(re.fullmatch(r"[0-9]{3,}", name) for name in names) or int(names[0]) > 1:
        return False
    remainders = [path.split("/")[level + 1 :] for path in paths]
    is_from_zero, is_wide = int(names[0]) == 0, len(names[0]) > _MAX_CLASS_DIGITS
    is_one_series = _is_one_series([parts[-1] for parts in remainders], labels)
    if is_from_zero and (
        (is_wide and is_one_series)
        or all(int(name) % _SHARD_STRIDE == 0 for name in names)
        or _have_shared_subdirectories(remainders, labels)
    ):
        return True
    has_shard_sizes = all(sizes[name] == max(sizes.values()) for name in names[:-1])
    if has_shard_sizes and (is_one_series or (is_from_zero and is_wide)):
        raise _create_ambiguity_error(names, names, level)
    return False


def _is_one_series(file_names: list[str], labels: list[str]) -> bool:
    """Return True if each file has its own number, and the numbers ascend with the labels."""
    matches = (re.fullmatch(r"\D*(\d+)\.\w+", name) for name in file_names)
    numbered = {int(match[1]): label for match, label in zip(matches, labels, strict=True) if match}
    return [numbered[number] for number in sorted(numbered)] == sorted(labels)


def _have_shared_subdirectories(remainders: list[list[str]], labels: list[str]) -> bool:
    """Return True if the next level repeats across the directories, as classes do in shards."""
    if any(len(parts) == 1 for parts in remainders):
        return False
    children = [parts[0] for parts in remainders]
    return len(set(zip(labels, children, strict=True))) > len(set(children)) > 1


def _create_ambiguity_error(
    suspects: Sequence[str], names: Collection[str], level: int
) -> ValueError:
    return ValueError(
        f"its {len(names)} directories at level {level}, which include {min(suspects)!r}, may or "
        f"may not be classes; pass label_column={level} (--label-column {level}) if they are, "
        "or else label_column=False (--no-labels) or one of the directories"
    )
