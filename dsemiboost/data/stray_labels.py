"""Rare labels that are probably no class: misspellings, and a description of the column."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from dsemiboost.data.notation import normalize_level, parse_integer

_DESCRIPTION_RATIO = 3  # every class is at least this many times more frequent than a description
_TYPO_RATIO = 10  # a misspelling is at least this many times rarer than its class
_MAX_TYPO_ROWS, _MAX_TYPO_FRACTION = 3, 0.02  # it exceeds at most one; the second is of its class
_LETTER, _SYMBOL = r"[^\W\d_]", r"(?!\s)[\W\d]"
_ENCLOSING_CHARACTERS = " \t\r\n\"'\u200b\ufeff"


def find_description_label(class_counts: Mapping[Any, int]) -> str | None:
    """Return the first label if it is a phrase that is longer and much rarer than every other.

    A second header row, such as the questions in a survey's export, gives such a label.
    """
    first, *others = class_counts
    is_phrase = isinstance(first, str) and " " in first.strip()
    if not is_phrase or len(others) < 2 or len(first) <= max(map(len, others)):
        return None
    min_count = min(class_counts[label] for label in others)
    return first if _DESCRIPTION_RATIO * class_counts[first] <= min_count else None


def find_misspelled_labels(class_counts: Mapping[Any, int]) -> list[tuple[str, str]]:
    """Return pairs of a label and a more frequent one of which it is probably a misspelling.

    They differ only in case, width, quotes or punctuation, or the first is rare and differs by one
    edit. A digit counts only in place of a letter, and a word's first letter only if transposed.
    """
    labels = sorted(
        (label for label in class_counts if isinstance(label, str)),
        key=lambda label: (-class_counts[label], label),
    )
    pairs, normalized, neighbors = [], dict[str, str](), defaultdict[str, list[str]](list)
    substitutions = set()
    for label in labels:
        key, count = _normalize_label(label), class_counts[label]
        variants = sorted({key, *_delete_letters(key)})
        symbols = *_delete_non_letters(key), *_mask_characters(key, _SYMBOL)
        similar = [normalized[other] for other in _transpose_letters(key) if other in normalized]
        similar += [other for v in (*variants, *symbols) for other in neighbors[v]]
        matches = [other for other in similar if _is_typo_frequency(count, class_counts[other])]
        if (joined := re.sub(r"(?<=\D) (?=\D)", "", key)) in normalized:
            pairs.append((label, normalized[joined]))
        elif matches:
            pairs.append((label, matches[0]))
            if _is_substitution(key, _normalize_label(matches[0])):
                substitutions.add(label)
        for spelling in (key, joined):
            normalized.setdefault(spelling, label)
        for variant in variants:
            neighbors[variant].append(label)
        for variant in _mask_characters(key, _LETTER):
            neighbors[variant].append(label)
    # Among many rare classes, some differ from another by one letter, as Iraq does from Iran.
    rare_count = sum(_is_typo_frequency(class_counts[x], class_counts[labels[0]]) for x in labels)
    has_long_tail = rare_count > 2 * len(pairs)
    return [pair for pair in pairs if not (has_long_tail and pair[0] in substitutions)]


def _is_substitution(key: str, other: str) -> bool:
    """Return whether `key` has one letter in place of one of `other`."""
    changed = [a for a, b in zip(key, other, strict=False) if a != b]
    return len(key) == len(other) and len(changed) == 1 and changed[0].isalpha()


def _is_typo_frequency(count: int, class_count: int) -> bool:
    max_count = max(_MAX_TYPO_ROWS, _MAX_TYPO_FRACTION * class_count)
    return count <= min(class_count / _TYPO_RATIO, max_count)


def _normalize_label(label: str) -> str:
    stripped = unicodedata.normalize("NFKC", label).strip(_ENCLOSING_CHARACTERS)
    if (integer := parse_integer(stripped)) is not None:
        return str(integer)
    stripped = stripped.rstrip(".,;:!?")
    # Case distinguishes single letters.
    return normalize_level(stripped) if len(stripped) > 1 else stripped or label


def _delete_letters(key: str) -> Iterator[str]:
    """Yield each deletion in a word of 4 letters or more. Strings one edit apart share a result."""
    for word in re.finditer(r"[^\W\d_]{4,}", key):
        for index in range(word.start() + 1, word.end()):
            yield key[:index] + key[index + 1 :]


def _delete_non_letters(key: str) -> Iterator[str]:
    """Yield each deletion of a digit or symbol between two letters, as in sp4m."""
    return (masked.replace("\0", "") for masked in _mask_characters(key, _SYMBOL))


def _mask_characters(key: str, pattern: str) -> Iterator[str]:
    """Yield `key` with NUL in place of each match of `pattern` between two letters."""
    for match in re.finditer(f"(?<={_LETTER}){pattern}(?={_LETTER})", key):
        yield f"{key[: match.start()]}\0{key[match.end() :]}"


def _transpose_letters(key: str) -> Iterator[str]:
    """Yield each exchange of two adjacent letters in a word of 3 letters or more."""
    for word in re.finditer(r"[^\W\d_]{3,}", key):
        for index in range(word.start(), word.end() - 1):
            yield key[:index] + key[index + 1] + key[index] + key[index + 2 :]
