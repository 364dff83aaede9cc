"""Whether a conversation contains a value. No rule depends on the words of a language."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property

from needle.messages import Entry, Query, Results

_WORD = re.compile(r"[^\W_]+")
# A Latin word with its digits and minus sign, or one letter of another script. Those may have no
# space around an ID.
_EXACT_TOKEN = re.compile(r"(?:(?<![^\W_])-(?=\d))?[0-9a-z\u00c0-\u024f]+|[^\W_]")
_MINUS = r"(?P<minus>(?<![0-9A-Za-z])-[$£¥€]?)?"  # Not the hyphen of "A-5" or "10-20".
_NUMBER = re.compile(_MINUS + r"(?P<digits>\d+(?:[.,'_ \u00a0\u2009\u2019\u202f]\d+)*)")
_EXPONENT_FORM = re.compile(_MINUS + r"(?P<digits>\b\d{1,20}(?:\.\d{1,20})?[eE][+-]?\d{1,2}\b)")
_NUMERIC_STRING = re.compile(r"-?\d+(\.\d+)?")
_MAX_FUZZY_CHARACTERS = 200_000
_MIN_TRIGRAM_SHARE = 0.6  # It admits an inflection or another spelling.
_MIN_FREE_TEXT_BYTES = 20  # Of letters.


def iter_source_texts(history: Sequence[Entry], *, include_queries: bool = True) -> Iterator[str]:
    """Yield the texts that users and tools supplied, newest first."""
    for entry in reversed(history):
        if isinstance(entry, Results):
            yield entry.source_text
        elif include_queries and isinstance(entry, Query):
            yield entry.text


class GroundingIndex:
    """An index of the texts that values may come from. Each part is built on its first use."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = list(texts)
        self._tokenized: list[tuple[str, set[str]]] = []  # For the first of `_texts`.

    def contains(self, value: object) -> bool:
        """Return whether all of a JSON value occurs, in any inflection, spelling or unit.

        `False` and `None` state nothing, so they always occur.
        """
        if isinstance(value, list | Mapping):
            return all(map(self.contains, _get_items(value)))
        if isinstance(value, bool) or value is None:
            return not value
        if isinstance(value, int | float | Decimal):
            number = Decimal(str(value))
            return self.contains_number(number) or self._contains_scaled(number)
        return self._contains_string(str(value))

    def contains_exactly(self, value: object) -> bool:
        """Return whether all of a JSON value occurs as complete words, as an ID must.

        Only case and separators may differ.
        """
        if isinstance(value, list | Mapping):
            return all(map(self.contains_exactly, _get_items(value)))
        if not (tokens := _split_exact_tokens(str(value))):
            return any(str(value) in text for text in self._texts)
        phrase = f" {' '.join(tokens)} "
        return any(
            token_set.issuperset(tokens) and (len(tokens) == 1 or phrase in text)
            for text, token_set in self._iter_tokenized()
        )

    def contains_number(self, number: Decimal) -> bool:
        """Return whether `number` occurs with all its digits and its sign."""
        return number in self._numbers

    def _contains_scaled(self, number: Decimal) -> bool:
        """Match 0.05 to "5%" and 2000 to "2 km". A factor of ten is more often a mistake."""
        significand, exponent = _split_scientific(number)
        return any(abs(exponent - other) >= 2 for other in self._exponents.get(significand, ()))

    def _contains_string(self, value: str) -> bool:
        if (number := parse_number(value)) is not None and self.contains_number(number):
            return True
        if number is not None and self.contains_number(number.copy_negate()):
            return False
        words = _normalize_words(value)
        for digits in map(Decimal, re.findall(r"\d+", words)):  # A "-" may be only a separator.
            if not (self.contains_number(digits) or self.contains_number(digits.copy_negate())):
                return False
        if not words.isascii() and words.strip() in self._words:  # A script without spaces.
            return True
        if any(map(self._is_only_in_longer_name, _WORD.findall(value))):
            return False
        trigrams = [
            f" {word} "[offset : offset + 3]
            for word in re.findall(r"[^\d ]+", words)
            for offset in range(len(word))
        ]
        match_count = sum(trigram in self._words for trigram in trigrams)
        return match_count >= _MIN_TRIGRAM_SHARE * len(trigrams)

    def _is_only_in_longer_name(self, word: str) -> bool:
        """A word that "starting" contains is its stem, but one in "Marianne" is another name."""
        if not (word.isalpha() and word.istitle()):
            return False
        name = normalize_text(word)
        return f" {name} " not in self._words and name in self._capitalized_words

    def _iter_tokenized(self) -> Iterator[tuple[str, set[str]]]:
        """Tokenize on demand, since a value is usually in one of the first texts."""
        for index, text in enumerate(self._texts):
            if index == len(self._tokenized):
                tokens = _split_exact_tokens(text)
                self._tokenized.append((f" {' '.join(tokens)} ", set(tokens)))
            yield self._tokenized[index]

    @cached_property
    def _fuzzy_text(self) -> str:
        pieces, budget = [], _MAX_FUZZY_CHARACTERS
        for text in self._texts:
            pieces.append(text[:budget])
            if (budget := budget - len(text)) <= 0:
                break
        return "\n".join(pieces)

    @cached_property
    def _words(self) -> str:
        return _normalize_words(self._fuzzy_text)

    @cached_property
    def _capitalized_words(self) -> str:
        return normalize_text(" ".join(filter(str.istitle, _WORD.findall(self._fuzzy_text))))

    @cached_property
    def _numbers(self) -> set[Decimal]:
        return set(_iter_numbers(self._fuzzy_text.replace("\u2212", "-")))

    @cached_property
    def _exponents(self) -> Mapping[str, set[int]]:
        exponents = defaultdict(set)
        for significand, exponent in map(_split_scientific, filter(None, self._numbers)):
            exponents[significand].add(exponent)
        return exponents


def is_free_text(value: object) -> bool:
    """Return whether a value has a string so long that a model may have composed it."""
    if isinstance(value, list | Mapping):
        return any(map(is_free_text, _get_items(value)))
    letters = "".join(filter(str.isalpha, value)) if isinstance(value, str) else ""
    return len(letters.encode()) >= _MIN_FREE_TEXT_BYTES


def parse_number(value: object) -> Decimal | None:
    """Return an integer, a `Decimal` or a numeric string as a `Decimal`, and otherwise `None`."""
    is_numeric_string = isinstance(value, str) and _NUMERIC_STRING.fullmatch(value)
    return Decimal(str(value)) if is_numeric_string or type(value) in (int, Decimal) else None


def normalize_text(text: str) -> str:
    """Return `text` in lower case and without accents."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold())


def fold_text(text: str) -> str:
    """Return the normalized letters and digits of `text`."""
    return "".join(_WORD.findall(normalize_text(text)))


def _iter_numbers(text: str) -> Iterator[Decimal]:
    """Yield every reading of each number: "1,500" may be one number or two, in any locale."""
    for match in *_NUMBER.finditer(text), *_EXPONENT_FORM.finditer(text):
        digits = match["digits"]
        leading, trailing = {digits}, []  # A minus sign applies only to the leading readings.
        if match.re is _NUMBER and not digits.isdecimal():
            leading = set()
            for group in *re.finditer(r"\d+", digits), *re.finditer(r"\d+\.\d+", digits):
                if group.start():
                    trailing.append(group[0])
                else:
                    leading.add(group[0])
            for point in ".,":
                integer, _, fraction = re.sub(rf"[^\d{point}]", "", digits).partition(point)
                leading.add(f"{integer}.{fraction.partition(point)[0]}")
        yield from map(Decimal, trailing)
        if match["minus"]:
            yield from (Decimal(f"-{reading}") for reading in leading)
        # In a script without spaces, a "-" after a letter may also be a hyphen.
        if not match["minus"] or text[max(0, match.start() - 1)].isalpha():
            yield from map(Decimal, leading)


def _split_scientific(number: Decimal) -> tuple[str, int]:
    """Return the signed significant digits of `number`, and its power of ten."""
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    return f"-{digits}" if number.is_signed() else digits, number.adjusted()


def _split_exact_tokens(text: str) -> list[str]:
    return _EXACT_TOKEN.findall(text.casefold().replace("\u2212", "-"))


def _normalize_words(text: str) -> str:
    """Return the normalized words between spaces, with digits separated from letters."""
    words = " ".join(_WORD.findall(normalize_text(text)))
    return f" {' '.join(re.findall(r'[0-9]+|[^0-9]+', words))} "


def _get_items(value: list[object] | Mapping[str, object]) -> Iterable[object]:
    return value.values() if isinstance(value, Mapping) else value
