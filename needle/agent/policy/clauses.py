"""Locating the part of a query that a call is about, by the words that they share."""

import re
from collections.abc import Sequence
from itertools import pairwise

from needle.agent.policy.grounding import normalize_text

_WORD = re.compile(r"[^\W_]{3,}|\d+")
# Not a colon or a quote, after which there may be only the text of a message.
_CLAUSE_END = re.compile(r"[,;.!?]\s+|\n|[\u3001\u3002\uff01\uff0c\uff1b\uff1f]")
_MAX_QUERY_CHARACTERS = 20_000
_VALUE_WEIGHT = 3  # Of a word in an argument, relative to one in the tool's name.


def find_clauses(query: str, calls: Sequence[tuple[str, str]]) -> list[str]:
    """Return a clause for each call, which is given as its tool's name and its values.

    A clause ends at punctuation, or where the words of another call begin. A call that shares no
    word with the query gets all of it.
    """
    query = query[-_MAX_QUERY_CHARACTERS:]
    weights = [
        dict.fromkeys(_list_stems(name), 1) | dict.fromkeys(_list_stems(values), _VALUE_WEIGHT)
        for name, values in calls
    ]
    boundaries = {0, len(query), *(match.end() for match in _CLAUSE_END.finditer(query))}
    previous_owner, previous_end = None, 0
    for word in _WORD.finditer(query):
        stem = _get_stem(word[0])
        owners = [index for index, stems in enumerate(weights) if stem in stems]
        if len(owners) == 1:
            is_same_sentence = not _CLAUSE_END.search(query, previous_end, word.start())
            if previous_owner not in (None, owners[0]) and is_same_sentence:
                boundaries.add(previous_end)
            previous_owner, previous_end = owners[0], word.end()
    clauses = [query[start:end].strip() for start, end in pairwise(sorted(boundaries))]
    clause_stems = [set(_list_stems(clause)) for clause in clauses]
    selected = []
    for stems in weights:
        scores = [sum(stems.get(stem, 0) for stem in each) for each in clause_stems]
        selected.append(clauses[scores.index(max(scores))] if any(scores) else query)
    return selected


def compute_overlap(text: str, source: str, *, ignored: str = "") -> float:
    """Return the share of the words of `text` that `source` has and `ignored` lacks."""
    stems = set(_list_stems(text)).difference(_list_stems(ignored))
    shared = stems.intersection(_list_stems(source[-_MAX_QUERY_CHARACTERS:]))
    return len(shared) / len(stems) if stems else 0.0


def _list_stems(text: str) -> list[str]:
    return [*map(_get_stem, _WORD.findall(text))]


def _get_stem(word: str) -> str:
    return normalize_text(word)[:5]
