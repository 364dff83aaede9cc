"""The scheduler, the waiting queue and the supervisor, on fake KV and without a model."""

import random
from collections import Counter

import pytest

from needle.workers.inference.jobs import Job
from needle.workers.inference.scheduling import scheduler as scheduler_module
from needle.workers.inference.scheduling.cache import BLOCK_SIZE
from needle.workers.inference.scheduling.scheduler import (
    INTERACTIVE_WEIGHT,
    MAX_COPIED_PREFIX_LENGTH,
    MAX_PREFILL_TOKENS,
    Scheduler,
)
from needle.workers.inference.scheduling.sequence import SequenceState
from needle.workers.inference.scheduling.supervisor import (
    MAX_OOM_BACKOFF_LEVEL,
    MAX_RESTARTS,
    RESTART_WINDOW,
    Supervisor,
)
from needle.workers.inference.scheduling.waiting_queue import WaitingQueue
from tests.fake_kv import append_tokens, audit_cache, create_cache

PREFIX = list(range(1000, 1100))


def make_job(name=None, **options):
    return Job(name, replies=None, **options)


def create_scheduler(capacity=100_000, *, max_batch=8, keeps_cache=True, shares_prefixes=True):
    return Scheduler(
        create_cache(capacity, is_trimmable=shares_prefixes),
        max_batch,
        keeps_cache=keeps_cache,
        shares_prefixes=shares_prefixes,
    )


def add_sequence(scheduler, tokens, *, prefix=(), **job_options):
    sequence = SequenceState(make_job(**job_options), [*prefix, *tokens], len(prefix))
    scheduler.add(sequence)
    return sequence


def run_step(scheduler, oom_backoff_level=0):
    """Simulate one forward pass, and return the number of tokens computed for each sequence."""
    batch = scheduler.schedule(scheduler.select_active(oom_backoff_level), oom_backoff_level)
    for scheduled in batch:
        sequence, segment = scheduled.sequence, scheduled.segment
        append_tokens(segment, scheduled.tokens)
        context = [*(segment.parent.kv.tokens if segment.parent else ()), *segment.kv.tokens]
        assert context == sequence.tokens[: len(context)]
        assert scheduled.needs_sampling == (context == sequence.tokens)
        if scheduled.needs_sampling:
            sequence.tokens.append(len(context) % 7)
    pinned = [segment for s in scheduler.sequences for segment in (s.prefix, s.segment) if segment]
    audit_cache(scheduler.cache, pinned)
    return {scheduled.sequence: len(scheduled.tokens) for scheduled in batch}


def test_a_long_prompt_is_prefilled_in_chunks_and_then_decoded():
    scheduler = create_scheduler()
    sequence = add_sequence(scheduler, [1] * (2 * MAX_PREFILL_TOKENS + 5))
    token_counts = [run_step(scheduler)[sequence] for _ in range(4)]
    assert token_counts == [MAX_PREFILL_TOKENS, MAX_PREFILL_TOKENS, 5, 1]
    assert len(sequence.output_tokens) == 2


def test_decoding_does_not_count_against_the_prefill_budget():
    scheduler = create_scheduler()
    decoding = add_sequence(scheduler, [1])
    run_step(scheduler)
    prefilling = add_sequence(scheduler, [2] * 1000)
    assert run_step(scheduler) == {decoding: 1, prefilling: MAX_PREFILL_TOKENS}


def test_the_oldest_prefill_gets_a_quarter_of_the_budget_and_the_shortest_get_the_rest():
    scheduler, quarter = create_scheduler(), MAX_PREFILL_TOKENS // 4
    oldest, _, medium, short = (
        add_sequence(scheduler, [length] * length) for length in (1000, 900, 500, 10)
    )
    assert run_step(scheduler) == {oldest: quarter, short: 10, medium: 3 * quarter - 10}


def test_oom_backoff_halves_the_batch_size_the_prefill_budget_and_the_soft_limit():
    scheduler = create_scheduler(8000, max_batch=4)
    sequences = [add_sequence(scheduler, [token] * 300) for token in range(4)]
    assert scheduler.select_active(1) == sequences[:2]
    assert sum(run_step(scheduler, 1).values()) == MAX_PREFILL_TOKENS // 2
    assert scheduler.cache.soft_limit == 4000
    assert run_step(scheduler, MAX_OOM_BACKOFF_LEVEL) == {sequences[0]: 8}


def test_a_shared_prefix_is_prefilled_and_stored_once():
    scheduler = create_scheduler()
    sequences = [add_sequence(scheduler, [token], prefix=PREFIX) for token in range(4)]
    assert run_step(scheduler) == {sequences[0]: len(PREFIX)}
    assert run_step(scheduler) == dict.fromkeys(sequences, 1)
    assert scheduler.cache.used == len(PREFIX) + 4 * BLOCK_SIZE


@pytest.mark.parametrize(
    ("prefix", "shares_prefixes"), [(PREFIX[:MAX_COPIED_PREFIX_LENGTH], True), (PREFIX, False)]
)
def test_a_short_or_unshareable_prefix_is_prefilled_once_and_copied(prefix, shares_prefixes):
    scheduler = create_scheduler(shares_prefixes=shares_prefixes)
    sequences = [add_sequence(scheduler, [token], prefix=prefix) for token in range(2)]
    assert run_step(scheduler) == {sequences[0]: len(prefix)}
    assert run_step(scheduler) == dict.fromkeys(sequences, 1)
    assert [sequence.segment.parent for sequence in sequences] == [None, None]


@pytest.mark.parametrize(("keeps_cache", "expected_count"), [(True, 1), (False, len(PREFIX) + 3)])
def test_a_later_turn_reuses_kv_only_with_keeps_cache(keeps_cache, expected_count):
    scheduler = create_scheduler(keeps_cache=keeps_cache)
    first = add_sequence(scheduler, [1, 2], prefix=PREFIX)
    while not first.output_tokens:
        run_step(scheduler)
    scheduler.remove(first)
    second = add_sequence(scheduler, [1, 2, 3], prefix=PREFIX)
    assert run_step(scheduler) == {second: expected_count}


def test_each_priority_has_its_own_batch_slots():
    scheduler = create_scheduler(max_batch=2)
    background = [add_sequence(scheduler, [1], priority="background") for _ in range(3)]
    interactive = [add_sequence(scheduler, [2]) for _ in range(3)]
    assert scheduler.select_active(0) == interactive[:2] + background[:2]


def test_priorities_get_separate_forward_passes_in_the_ratio_of_their_weights():
    scheduler = create_scheduler()
    background = add_sequence(scheduler, [1], priority="background")
    interactive = add_sequence(scheduler, [2])
    cycle = [{interactive: 1}] * INTERACTIVE_WEIGHT + [{background: 1}]
    assert [run_step(scheduler) for _ in range(3 * len(cycle))] == 3 * cycle


def test_a_job_that_skips_the_queue_exceeds_the_batch_size_except_during_oom_backoff():
    scheduler = create_scheduler(max_batch=1)
    running = add_sequence(scheduler, [1])
    add_sequence(scheduler, [2])
    immediate = add_sequence(scheduler, [3], skips_queue=True)
    assert list(run_step(scheduler)) == [running, immediate]
    assert list(run_step(scheduler, oom_backoff_level=1)) == [running]
    assert immediate.segment is None


def test_the_newest_sequence_is_preempted_and_later_recomputes_its_kv():
    scheduler = create_scheduler(3 * BLOCK_SIZE)
    oldest = add_sequence(scheduler, [1] * BLOCK_SIZE)
    middle, newest = add_sequence(scheduler, [2] * 5), add_sequence(scheduler, [3] * 5)
    assert list(run_step(scheduler)) == [oldest, middle, newest]
    assert run_step(scheduler) == {oldest: 1, middle: 1}
    assert (newest.segment, len(newest.output_tokens)) == (None, 1)
    scheduler.remove(oldest)
    assert run_step(scheduler) == {middle: 1, newest: 6}


def test_an_interactive_sequence_preempts_an_older_background_sequence():
    scheduler = create_scheduler(BLOCK_SIZE)
    background = add_sequence(scheduler, [1], priority="background")
    run_step(scheduler)
    interactive = add_sequence(scheduler, [2])
    assert run_step(scheduler) == {interactive: 1}
    assert background.segment is None


def test_a_short_sequence_does_not_overtake_a_long_one_that_waits_for_memory():
    scheduler = create_scheduler(3 * BLOCK_SIZE)
    running, long, _ = (add_sequence(scheduler, [n] * n) for n in (5, 2 * BLOCK_SIZE + 1, 6))
    assert list(run_step(scheduler)) == [running]
    scheduler.remove(running)
    assert list(run_step(scheduler)) == [long]


def test_a_background_sequence_gets_memory_after_the_background_delay(monkeypatch):
    monkeypatch.setattr(scheduler_module, "BACKGROUND_DELAY", 10)
    scheduler = create_scheduler(BLOCK_SIZE)
    background = add_sequence(scheduler, [1], priority="background")
    was_scheduled = []
    for _ in range(11):
        interactive = add_sequence(scheduler, [2])
        was_scheduled.append(background in run_step(scheduler))
        scheduler.remove(interactive)
    assert was_scheduled == [False] * 10 + [True]


def test_after_a_failed_forward_pass_each_sequence_is_retried_alone():
    scheduler = create_scheduler()
    sequences = [add_sequence(scheduler, [token] * 3) for token in range(3)]
    run_step(scheduler)
    assert not Supervisor().isolate_failure(ValueError(), sequences, 1)
    scheduler.replace_cache(create_cache(1000))
    assert [run_step(scheduler) for _ in sequences] == [{sequence: 4} for sequence in sequences]
    assert run_step(scheduler) == dict.fromkeys(sequences, 1)


def test_a_sequence_fails_only_if_its_isolated_retry_fails():
    supervisor, batch = Supervisor(), [SequenceState(make_job(), [1], 0)]
    assert not supervisor.isolate_failure(ValueError(), batch, 1)
    assert supervisor.isolate_failure(ValueError(), batch, 1) == batch
    batch[0].tokens.append(2)
    assert not supervisor.isolate_failure(ValueError(), batch, 2)


@pytest.mark.parametrize(("interval", "expected"), [(1, None), (RESTART_WINDOW, ())])
def test_only_restarts_within_the_window_count_against_the_limit(interval, expected):
    supervisor = Supervisor()
    results = [
        supervisor.isolate_failure(ValueError(), [], index * interval)
        for index in range(MAX_RESTARTS + 1)
    ]
    assert results == [()] * MAX_RESTARTS + [expected]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("[metal::malloc] 9 bytes")])
def test_oom_raises_the_backoff_level_until_a_completion_after_the_window(error):
    supervisor, sequence = Supervisor(), SequenceState(make_job(), [1], 0)
    assert supervisor.isolate_failure(error, [sequence], 10) == ()
    assert not sequence.needs_isolated_retry
    supervisor.record_completion(9 + RESTART_WINDOW)
    assert supervisor.oom_backoff_level == 1
    supervisor.record_completion(10 + RESTART_WINDOW)
    assert supervisor.oom_backoff_level == 0


def test_the_waiting_queue_is_round_robin_over_keys_and_fifo_within_a_key():
    queue = WaitingQueue()
    for name in "a1", "a2", "a3", "b1", "c1", "c2":
        queue.add(make_job(name, fairness_key=name[0]))
    names = [queue.pop("interactive").request for _ in range(len(queue))]
    assert names == ["a1", "b1", "c1", "a2", "c2", "a3"]
    assert (queue.pop("interactive"), len(queue)) == (None, 0)


def test_the_waiting_queue_separates_priorities_and_jobs_that_skip_it():
    queue = WaitingQueue()
    jobs = [make_job(1, priority="background"), make_job(2, skips_queue=True), make_job(3)]
    for job in jobs:
        queue.add(job)
    assert [queue.pop("interactive"), queue.pop("interactive")] == [jobs[2], None]
    assert (queue.pop_immediate(), len(queue)) == ([jobs[1]], 1)
    assert queue.pop("background") is jobs[0]
    for job in jobs:
        queue.add(job)
    assert Counter(queue.drain()) == Counter(jobs)
    assert (list(queue), len(queue)) == ([], 0)


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_under_random_load_every_sequence_finishes_and_no_memory_leaks(seed, shares_prefixes):
    rng = random.Random(seed)
    scheduler = create_scheduler(
        8 * BLOCK_SIZE, max_batch=4, keeps_cache=seed % 4 > 0, shares_prefixes=shares_prefixes
    )
    output_lengths = {}
    for step_index in range(5000):
        is_arriving = step_index < 200
        if is_arriving and rng.random() < 0.2:
            sequence = add_sequence(
                scheduler,
                [0] * rng.choice([0, 30, 250]) + rng.choices([0, 1], k=3),
                prefix=rng.choice([(), PREFIX[:20], PREFIX[:70], PREFIX]),
                priority=rng.choice(["interactive", "background"]),
                skips_queue=rng.random() < 0.1,
            )
            output_lengths[sequence] = rng.randint(1, 20)
        if is_arriving and scheduler.sequences and rng.random() < 0.03:
            scheduler.remove(rng.choice(scheduler.sequences))  # A cancellation.
        if is_arriving and rng.random() < 0.01:
            scheduler.replace_cache(create_cache(8 * BLOCK_SIZE, is_trimmable=shares_prefixes))
        token_counts = run_step(scheduler, oom_backoff_level=rng.choice([0] * 9 + [1]))
        assert bool(token_counts) == bool(scheduler.sequences)
        assert len({sequence.job.priority for sequence in token_counts}) <= 1
        for sequence in token_counts:
            if len(sequence.output_tokens) == output_lengths[sequence]:
                scheduler.remove(sequence)
        if not (is_arriving or scheduler.sequences):
            break
    assert scheduler.sequences == []
    audit_cache(scheduler.cache, [])
