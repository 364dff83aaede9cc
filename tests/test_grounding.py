"""Whether a conversation contains a value."""

from decimal import Decimal

import pytest

from needle.agent.policy.grounding import GroundingIndex


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("living_room", "the Living Room lights", True),
        ("start", "Starting now", True),
        ("Zurich", "nach Zürich", True),
        ("東京", "明日の東京の天気", True),
        (1500.5, "1.500,50 € bitte", True),
        (1500.5, "$1,500.50", True),
        ([3, {"unit": "cm"}], "3cm", True),
        (False, "", True),
        ([0.05, 2000], "5% of 2 km", True),
        (50, "5 of them", False),
        (0, "500 of them", False),
        ("kitchen", "turn on the lights", False),
        (2, "a table for 12 at 20:00", False),
        ("at 19:30", "at 19:00", False),
        (["a", "Paris"], "a trip", False),
        ("2030-01-02", "on 2 January, 01/2030", True),
        ("UTC-5", "in UTC -5", True),
        (20, "pages 10-20", True),
        (-5, "気温-5度", True),
        (5, "1月-5月", True),
        (-1500.5, "a balance of -$1,500.50", True),
        (-0.05, "growth of -5%", True),
        (0.05, "growth of -5%", False),
        (-2e-5, "a rate of -2e-5", True),
    ],
)
def test_a_value_is_found_in_any_spelling_or_unit(value, text, expected):
    assert GroundingIndex([text]).contains(value) == expected


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (12345678901234567, "account 12345678901234567", True),
        (12345678901234568, "account 12345678901234567", False),
        ("12345678901234568", "account 12345678901234567", False),
        ("Maria", "Send it to Marianne", False),
        ("Maria", "Send it to Marianne and maria", True),
        ("Ann", "Send it to Joanna", False),
        (-5, "set it to -5", True),
        (-5, "set it to \u22125", True),
        (-5, "set it to 5", False),
        (5, "set it to -5", False),
        ("5", "set it to -5", False),
        ("-5", "set it to 5", False),
        (5, "close ticket-5", True),
        (-5, "close ticket-5", False),
    ],
)
def test_both_modes_agree_on_long_integers_names_and_signs(value, text, expected):
    index = GroundingIndex([text])
    assert (index.contains(value), index.contains_exactly(value)) == (expected, expected)


@pytest.mark.parametrize(
    ("value", "texts", "expected"),
    [
        ("r-48", ["R_48"], True),
        ("r-4", ["r-48"], False),
        ("A12", ["订单A12号"], True),
        ("ller", ["Müller"], False),
        ("new york", ["new", "york"], False),
        ("new york", ["york is new"], False),
        (["a", {"id": 7}], ["a", "7"], True),
        ("#", ["press #"], True),
        (2000, ["2 km"], False),
    ],
)
def test_an_exact_match_allows_only_case_and_separators_to_differ(value, texts, expected):
    assert GroundingIndex(texts).contains_exactly(value) == expected


def test_a_number_keeps_more_digits_than_the_decimal_context():
    digits = "1234567890" * 4
    index = GroundingIndex([f"-{digits}"])
    assert index.contains_number(Decimal(f"-{digits}"))
    assert not index.contains(Decimal(f"-{digits[:-1]}1"))
