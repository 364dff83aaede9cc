"""The model is shown a complete result, or a prefix with a truncation notice."""

import array
import collections
import enum
import json
import sqlite3
import uuid
from contextlib import closing
from datetime import date, timedelta
from decimal import Decimal
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest

from needle import Needle, Tool
from needle.messages import Call
from needle.rendering import RESULT_LIMIT
from tests.helpers import FakeModel

DAYS = [date(2027, 1, 1) + timedelta(n) for n in range(90)]
NUMBERS = list(range(1500))
Row = collections.namedtuple("Row", "name age")
Colour = enum.Enum("Colour", {"RED": "red"})


class Entity:
    def __init__(self):
        self.name, self._session = "Ana", object()


def select_rows():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT 1 AS id, 2 AS id, 'Ana' AS name").fetchall()


async def run_tool(fn):
    """Return the text that the model is shown of `fn`'s result, and the result itself."""
    model = FakeModel([Call("get", {})])
    response = await Needle([Tool("get", lambda: fn())], model=model).run("go")
    return model.requests[1].history[-1].outcomes[0].text, response["results"][0]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda: dict.fromkeys(DAYS, 1), {str(day): 1 for day in DAYS}),
        (
            lambda: {Colour.RED: Decimal("1.10"), 1: 1, "1": 2},
            {"red": "1.10", "1": 1, "1 (str)": 2},
        ),
        (lambda: [uuid.UUID(int=0), PurePosixPath("a")], [str(uuid.UUID(int=0)), "a"]),
        (lambda: Row("Ana", 31), {"name": "Ana", "age": 31}),
        (lambda: dict.fromkeys(NUMBERS).keys(), NUMBERS),
        (lambda: array.array("i", NUMBERS), NUMBERS),
        (lambda: (n for n in NUMBERS), NUMBERS),
        (select_rows, [{"id": 1, "id (2)": 2, "name": "Ana"}]),
        (lambda: sqlite3.connect(":memory:").execute("SELECT 1, 2"), [[1, 2]]),
        (Entity, {"name": "Ana"}),
        (lambda: np.arange(1500).reshape(1, -1), [NUMBERS]),
        (lambda: {np.int64(1): np.float32(0.5), "b": np.bool(True)}, {"1": 0.5, "b": True}),
        (lambda: np.array(DAYS[:1], "datetime64[ns]"), ["2027-01-01T00:00:00.000000000"]),
        (lambda: pd.DataFrame({"n": range(200)}), [{"n": n} for n in range(200)]),
        (lambda: pd.DataFrame({"n": [1]}, pd.Index(["a"], name="key")), [{"key": "a", "n": 1}]),
        (lambda: pd.Series(1, DAYS), {str(day): 1 for day in DAYS}),
    ],
)
async def test_result_within_the_limit_is_complete(fn, expected):
    assert json.loads((await run_tool(fn))[0]) == expected


@pytest.mark.parametrize(
    "fn",
    [
        lambda: np.zeros((10**5, 100)),
        lambda: pd.DataFrame({"n": range(10**5)}),
        lambda: {"a": ["x" * 10**7]},
        lambda: {date.min + timedelta(n): "" for n in range(10**4)},
        lambda: iter(int, 1),
    ],
)
async def test_result_over_the_limit_has_a_truncation_notice(fn):
    text, _ = await run_tool(fn)
    assert text[RESULT_LIMIT:].startswith(f"\n[cut here: the rest, after {RESULT_LIMIT} characters")


async def test_rendering_does_not_consume_the_callers_iterator():
    _, result = await run_tool(lambda: iter(range(20_000)))
    assert list(result) == list(range(20_000))
