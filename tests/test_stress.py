"""Small versions of `python -m benchmarks.stress`."""

import sqlite3

import pytest

from benchmarks.stress import cache_pressure, chaos, clients, crash_recovery, step_cost
from needle.agent.sessions.conversation import Conversation


async def test_random_failures_lose_and_repeat_no_call(tmp_path):
    metrics = await chaos.run_scenario(tmp_path, seed=1, run_count=300)
    expected_statuses = {"ok", "error", "timeout", "interrupted", "refused", "not_run"}
    assert expected_statuses <= metrics["outcomes"].keys()


@pytest.mark.one_loop
async def test_killed_process_repeats_no_side_effect(tmp_path):
    assert (await crash_recovery.run_scenario(tmp_path, seed=1, kill_count=6))["effects"] > 5


async def test_concurrent_clients_get_their_own_responses_and_leak_nothing(monkeypatch):
    monkeypatch.setattr("needle.server.listen.KEEP_ALIVE_TIMEOUT", 4)
    counts = await clients.run_scenario(seed=1, client_count=200, max_requests=64)
    assert counts.keys() == {"correct", "rejected", "disconnected"}


@pytest.mark.one_loop
async def test_cache_pressure_does_not_change_the_output(qwen):
    assert await cache_pressure.run_scenario(qwen, seed=1, session_count=8)


@pytest.mark.one_loop
async def test_step_in_a_long_session_needs_no_more_records_or_sql(tmp_path, monkeypatch):
    operations, connect, add = [], sqlite3.connect, Conversation.add

    def connect_and_count(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: operations.append(None), 10)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_and_count)
    monkeypatch.setattr(
        Conversation, "add", lambda *arguments: (operations.append(None), add(*arguments))
    )
    monkeypatch.setattr(step_cost, "SAMPLE_COUNT", 5)
    assert (await step_cost.measure_step_cost(tmp_path, 100, lambda: len(operations)))[
        "ratio"
    ] < 1.2
