"""Checking a call's dates against the day that the user named. Small models cannot count days."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

from needle.agent.policy.grounding import GroundingIndex
from needle.messages import WEEKDAYS, Outcome

_DATE = re.compile(r"(?<!\d)\d{4}-\d\d-\d\d(?!\d)")
_TIME = re.compile(r"(?<![\d:])T?(\d\d?):(\d\d)(?::00)?(?:Z|\+00:00)?(?![\d:])")
_DAY_OFFSETS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_MIN_DAY_PROBABILITY = 0.2
_MIN_RELATIVE_DAY_PROBABILITY = 0.33  # These words are what a model guesses if no day is named.
# A model may prefer to copy a day's name untranslated. Then one English name still dominates.
_MIN_DOMINANT_SHARE, _MIN_DOMINANT_DAY_PROBABILITY = 0.75, 0.05


@dataclass(frozen=True, slots=True)
class NamedDay:
    """A day in English, and each date that it may mean, the most likely first."""

    name: str
    dates: tuple[date, ...]


def choose_word(probabilities: Mapping[str, float]) -> str | None:
    """Return the word that the `DAY` probe clearly prefers, if there is one."""
    word = max(probabilities, key=probabilities.__getitem__)
    minimum = _MIN_DAY_PROBABILITY
    if word in _DAY_OFFSETS or word == "same":
        minimum = _MIN_RELATIVE_DAY_PROBABILITY
    elif probabilities[word] >= _MIN_DOMINANT_SHARE * sum(probabilities.values()):
        minimum = _MIN_DOMINANT_DAY_PROBABILITY
    return word if probabilities[word] >= minimum else None


def resolve_day(word: str | None, modifier: str | None, today: date) -> NamedDay | None:
    """`modifier` is "next", "last" or `None`."""
    if word in _DAY_OFFSETS and not modifier:
        return NamedDay(word, (today + timedelta(_DAY_OFFSETS[word]),))
    if word not in WEEKDAYS:
        return None
    in_this_week = WEEKDAYS.index(word) - today.weekday()
    coming, past = in_this_week % 7, in_this_week % 7 - 7
    offsets = {
        None: (coming, coming + 7) if coming == 0 else (coming,),
        "next": (in_this_week + 7, coming or 7),
        "last": (past, in_this_week - 7),
    }[modifier]
    name = f"{modifier} {word}" if modifier else word
    return NamedDay(name, tuple(today + timedelta(offset) for offset in offsets))


def find_previous_day(outcomes: Sequence[Outcome]) -> NamedDay | None:
    """Return "that day": the only date in the arguments of `outcomes`, or else in their results."""
    successes = [outcome for outcome in outcomes if outcome.status == "ok"]
    dates = set(list_dates([each.call.arguments for each in successes]))
    dates = dates or set(list_dates([each.text for each in successes]))
    return NamedDay("that day", tuple(dates)) if len(dates) == 1 else None


def list_dates(value: object) -> list[date]:
    """Return the ISO 8601 dates anywhere in a JSON value."""
    dates = []
    for text in _DATE.findall(str(value)):
        with suppress(ValueError):
            dates.append(date.fromisoformat(text))
    return dates


def find_wrong_date(arguments: Mapping[str, object], day: NamedDay, query: str) -> str | None:
    """Return the first argument with a date, unless some date is `day` or is stated in `query`."""
    source = GroundingIndex([_TIME.sub("", query)])
    for each in list_dates(arguments):
        is_same_weekday = each.weekday() == day.dates[0].weekday()
        is_stated = is_same_weekday and source.contains_number(Decimal(each.day))
        if each in day.dates or is_stated or str(each) in query:
            return None
    return next((name for name, value in arguments.items() if list_dates(value)), None)


def is_grounded_time(value: object, known_dates: set[date], source: GroundingIndex) -> bool:
    """Return whether a date, a time or both restate `source` in ISO form, as 15:00 does 3pm."""
    if not isinstance(value, str):
        return False
    dates, without_dates = list_dates(value), _DATE.sub(" ", value)
    times = [(int(hour), int(minute)) for hour, minute in _TIME.findall(without_dates)]
    if not (dates or times) or _TIME.sub("", without_dates).strip():
        return False

    def has_number(number: int) -> bool:
        return source.contains_number(Decimal(number))

    if not all(each in known_dates or has_number(each.day) for each in dates):
        return False
    # Beside a date, the time may be the start or the end of the day, or the end of a duration.
    return bool(dates) or all(
        (has_number(hour) or has_number(hour % 12 or 12)) and (not minute or has_number(minute))
        for hour, minute in times
    )
