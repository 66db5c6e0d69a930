"""Parses the text labels of lists and shards: numbers stay numbers, and names become classes."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .folder_scan import IMAGE_EXTENSIONS

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"[+-]?([0-9]+)(\.0*)?")
_NUMBER_WITH_COMMAS = re.compile(r"[+-]?[0-9.]+(,[0-9.]+)+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")  # Soft hyphens and marks that have no width.
_LABEL_SEPARATORS = re.compile(r"[\s,;|]+")
_WRITTEN_AS_A_LIST = re.compile(r"""\[.*\]|\{.*\}|\(.*[,'"].*\)|.+[;|].+""")
_FILE_EXTENSIONS = (*IMAGE_EXTENSIONS, ".gif", ".npy", ".npz", ".mat", ".nii", ".gz", ".json", ".xml", ".txt")
_WORDS_OF_A_CAPTION = 4
_FEW_CLASSES, _ROWS_OF_A_CLASS = 8, 6  # Some sets have five images for a caption.
_UNSPACED_SENTENCE = re.compile("[\u0e00-\u0e7f\u3001-\u9fff]{6}")  # In Thai, Japanese or Chinese.
_NAMES_COMPARED = 500  # The search for tags compares this many names, each with every other.
# What spreadsheets, pandas, R and databases write where there is no value, in lower case.
_MISSING = frozenset({"nan", "na", "n/a", "#n/a", "<na>", "null", "\\n", "?", "-"})
# Among this many names, one may be made of others by chance, as ImageNet's "ski mask" is.
_NAMES_PER_COINCIDENCE = 100
_MAX_NUMBERED_CLASSES = 1 << 20  # Above this, labels are ids rather than classes.

# The labels of the rows that are kept, the class names, and those rows (None for all of them).
Labelled = tuple[NDArray[Any], list[str], NDArray[np.int64] | None]


def checked_classes(classes: Iterable[str]) -> list[str]:
    names = list(classes)
    if isinstance(classes, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be a list of folder names or class names, but got {classes!r}")
    if not names or len(set(names)) != len(names):
        raise ValueError(f"classes must name at least one class, and each only once, but got {names}")
    return names


def numbered_classes(labels: NDArray[Any]) -> list[str]:
    count = int(labels.max()) + 1
    return list(map(str, range(count))) if count <= _MAX_NUMBERED_CLASSES else []


def vectors_as_array(labels: Sequence[Any]) -> NDArray[Any]:
    """Stack the labels as float32 rows if all are vectors of one length, or else as an object array."""
    shapes = {getattr(label, "shape", ()) for label in labels}
    return np.stack(labels) if len(shapes) == 1 and shapes != {()} else np.fromiter(labels, object)


def labels_from_text(
    texts: Sequence[str], codes: NDArray[Any], classes: list[str] | None, where: Callable[[int], str]
) -> Labelled:
    """Parse labels. Row `i` has the text `texts[codes[i]]`, and `where(i)` locates it for an error."""

    def refusal(text: str, fault: str) -> ValueError:
        return ValueError(f"{where(int(np.argmax(codes == texts.index(text))))}: {fault}")

    texts, codes = _one_form_of_each(texts, codes)
    if "" in texts:
        raise refusal("", "the label is empty")
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    are_numbers = len(numbers) == len(texts)
    if classes is not None and not (are_numbers and _only_name_numbers(classes, texts)):
        if pair := _near_duplicates(sorted(set(texts) - set(classes)), classes):
            raise refusal(pair[0], f"the label {pair[0]!a} is nearly the class {pair[1]!a}: correct one")
        return _by_name(texts, codes, classes)
    if not are_numbers:
        if odd := next(filter(_NUMBER_WITH_COMMAS.fullmatch, texts), None):
            raise refusal(odd, f"the label {odd!r} has a comma: write a decimal point, or pass classes=[...]")
        if odd := _describes_one_image(texts, len(codes)):
            fault = f"the label {odd[:200]!r} seems to be a file or a caption, and not a class"
            fix = "choose another column, read such targets in a dataset of your own, or pass classes=[...]"
            raise refusal(odd, f"{fault}: {fix}")
        if several := _several_in_one(texts) or _joined_by_commas(texts) or _set_of_tags(texts):
            fault = f"the label {several!r} seems to be several"
            fix = "give each image one, write vectors in a .lst, or pass classes=[...] if it is one name"
            raise refusal(several, f"{fault}: {fix}")
        if numbers:
            name = next(text for text in texts if not _NUMBER.fullmatch(text))
            fault = f"the label {name!r} is not a number, though {numbers[0]!r} is"
            raise refusal(name, f"{fault}: correct it, or pass classes=[...] if all are names")
        if odd := next(filter(_CONTROL_CHARACTER.search, texts), None):
            raise refusal(odd, f"the label {odd!a} has a control character: remove it, or pass classes=[...]")
        if missing := next((text for text in texts if text.lower() in _MISSING or text == "None"), None):
            fault = f"the label {missing!r} seems to stand for a missing one"
            fix = "correct it, or pass classes=[...] to keep or leave out its rows"
            raise refusal(missing, f"{fault}: {fix}")
        if pair := _near_duplicates(texts, texts):
            fault = f"the labels {pair[0]!a} and {pair[1]!a} are nearly the same"
            raise refusal(pair[0], f"{fault}: correct one, or pass classes=[...] if they are two classes")
        return _by_name(texts, codes, sorted(texts))

    values = [int(text) if _INTEGER.fullmatch(text) else float(text) for text in texts]
    are_whole = all(abs(value) < 2**63 and value % 1 == 0 for value in values)
    if misread := _misread_number(texts, values):
        raise refusal(misread[0], f"{misread[1]}, or pass classes=[...] if the labels are names")
    labels = np.array(list(map(int, values)), np.int64) if are_whole else np.array(values, np.float64)
    if classes is None:
        return labels[codes], numbered_classes(labels) if are_whole else [], None
    for text, value in zip(texts, values, strict=True):
        if value % 1 or not 0 <= value < len(classes):
            raise refusal(text, f"the label {text} is not the number of one of the {len(classes)} classes")
    return labels[codes], classes, None


def _one_form_of_each(texts: Sequence[str], codes: NDArray[Any]) -> tuple[Sequence[str], NDArray[Any]]:
    """Merge labels that differ only in the Unicode form of their accents, keeping the first form seen."""
    if all(map(str.isascii, texts)):
        return texts, codes
    firsts: dict[str, int] = {}
    first_codes = [
        firsts.setdefault(unicodedata.normalize("NFC", text), code) for code, text in enumerate(texts)
    ]
    kept, new_codes = np.unique(first_codes, return_inverse=True)
    return [texts[code] for code in kept.tolist()], new_codes[codes]


def _misread_number(texts: Sequence[str], values: Sequence[float]) -> tuple[str, str] | None:
    """Find a label that would lose its identity as a number. Return it with a message that says why."""
    spellings: dict[float, tuple[str, str]] = {}
    for text, value in zip(texts, values, strict=True):
        whole = _WHOLE_NUMBER.fullmatch(text)
        if not math.isfinite(value) or (whole and Decimal(text) != value):
            return text, f"the label {text[:40]} is too large to be held exactly: use smaller numbers"
        # `2`, `2.0` and `2e+00` are one number, but `1.1` and `1.10`, or `1` and `01`, may be two codes.
        digits = whole[1] if whole else text
        if not value % 1 and re.search("[eE][+-]", text):
            digits = str(abs(int(value)))
        other_digits, other = spellings.setdefault(value, (digits, text))
        if other_digits != digits:
            return text, f"the labels {other} and {text} are the same number: write them alike"
    return None


def _describes_one_image(texts: Sequence[str], row_count: int) -> str | None:
    """Find a label that is a mask's path or a caption, which would make each row a class of its own."""
    files = [text for text in texts if text.lower().endswith(_FILE_EXTENSIONS)]
    if 2 * len(files) > len(texts):
        return files[0]
    return caption_among(texts, row_count)


def caption_among(texts: Sequence[str], row_count: int, *, is_likely: bool = False) -> str | None:
    """Find a caption, if that is what these distinct labels are.

    If they come from where captions are usually kept, `is_likely` lets them be shorter and repeat more.
    """
    if is_likely and len(texts) > _FEW_CLASSES and _ROWS_OF_A_CLASS * len(texts) > row_count:
        phrases = [text for text in texts if len(text.split()) > 2 or _UNSPACED_SENTENCE.search(text)]
        if 2 * len(phrases) > len(texts):
            return phrases[0]
    captions = [text for text in texts if len(text.partition(",")[0].split()) >= _WORDS_OF_A_CAPTION]
    return captions[0] if len(captions) > 2 and 2 * len(captions) > row_count else None


def _several_in_one(texts: Sequence[str]) -> str | None:
    """Find a label that is a list of labels, each combination of which would become a class of its own."""
    known, combinations = set(texts), dict[frozenset[str], list[str]]()
    coincidences_left = len(texts) // _NAMES_PER_COINCIDENCE
    for text in texts:
        parts = _LABEL_SEPARATORS.split(text)
        if _WRITTEN_AS_A_LIST.fullmatch(text):
            return text
        is_phrase = len(parts) > 1 and text.replace(" ", "").isalpha()
        if is_phrase and coincidences_left and known.issuperset(parts):
            coincidences_left -= 1
            continue
        if len(parts) > 1 and (
            all(part in known or _NUMBER.fullmatch(part) for part in parts)
            or combinations.setdefault(frozenset(parts), parts) != parts
        ):
            return text
    return None


def _joined_by_commas(texts: Sequence[str]) -> str | None:
    """Find a label with a part that is another label or, if no space follows its commas, part of another.

    A comma alone proves nothing, as one name may have it: "tench, Tinca tinca", or "Lyon, France".
    """
    parts = {text: {part.strip() for part in text.split(",")} for text in texts}
    uses = Counter(part for each in parts.values() for part in each)
    joined = [
        text
        for text, each in parts.items()
        if len(each) > 1 and any(part in parts or (uses[part] > 1 and ", " not in text) for part in each)
    ]
    return joined[0] if len(joined) > len(texts) // _NAMES_PER_COINCIDENCE else None


def _set_of_tags(texts: Sequence[str]) -> str | None:
    """Find a label whose words are tags, as in "clear primary" beside "agriculture clear primary water".

    Names share words too. But tags are in alphabetical order, or make more labels than there are words.
    """
    words = {text: _LABEL_SEPARATORS.split(text) for text in texts[:_NAMES_COMPARED]}
    phrases = {text: set(each) for text, each in words.items() if len(each) > 1}
    within = [text for text, tags in phrases.items() if any(tags < other for other in phrases.values())]
    are_sorted = len(phrases) > 2 and all(
        each == sorted(each) and each[0].islower() for each in words.values()
    )
    are_many = len(set().union(*words.values())) < len(words) <= 4 * len(within)
    return within[0] if within and (are_sorted or are_many) else None


def _near_duplicates(texts: Sequence[str], classes: Sequence[str]) -> tuple[str, str] | None:
    """Find a text and a class that differ only in case, spacing, a final full stop or notation."""

    def plain(text: str) -> str | float:
        if _NUMBER.fullmatch(text):
            return float(text)
        visible = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
        return " ".join(visible.casefold().removesuffix(".").split())

    names = {plain(name): name for name in reversed(classes)}
    return next(((text, name) for text in texts if (name := names.get(plain(text), text)) != text), None)


def _only_name_numbers(classes: list[str], texts: Sequence[str]) -> bool:
    """Whether `classes` says what numeric labels are called, rather than which labels there are."""
    return classes == list(map(str, range(len(classes)))) or set(texts).isdisjoint(classes)


def _by_name(texts: Sequence[str], codes: NDArray[Any], classes: list[str]) -> Labelled:
    numbers = {name: label for label, name in enumerate(classes)}
    labels = np.array([numbers.get(text, -1) for text in texts], np.int64)[codes]
    kept = np.flatnonzero(labels >= 0)
    if not len(kept):
        raise ValueError(f"no label is among the classes {classes[:5]}: the labels begin {list(texts[:5])}")
    return (labels, classes, None) if len(kept) == len(labels) else (labels[kept], classes, kept)
