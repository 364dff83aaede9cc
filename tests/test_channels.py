"""Bounded channels, and exception groups."""

import pytest

from needle.channels import ChannelFullError, ThreadChannel
from needle.errors import unwrap_exception_group


async def test_a_channel_holds_at_most_its_capacity():
    with ThreadChannel(capacity=2) as channel:
        channel.post("a")
        channel.post("b")
        with pytest.raises(ChannelFullError, match="2 unread"):
            channel.post("c")
        assert await channel.receive() == "a"
        channel.post("d")
        assert [await channel.receive(), await channel.receive()] == ["b", "d"]


async def test_offered_messages_leave_capacity_for_a_reply():
    with ThreadChannel(capacity=4) as channel:
        for progress in range(100):
            channel.offer(progress)
        channel.post("reply")
        assert [await channel.receive() for _ in range(3)] == [0, 1, "reply"]


def test_unwrapping_a_group_loses_no_exception():
    first = KeyError("first")
    group = ExceptionGroup("", [ExceptionGroup("", [first, OSError("second")]), TypeError("third")])
    assert unwrap_exception_group(group) is first
    assert [note.splitlines()[-1] for note in first.__notes__] == [
        "OSError: second",
        "TypeError: third",
    ]
