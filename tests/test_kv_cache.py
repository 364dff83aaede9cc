"""`SegmentCache` on fake KV: prefix sharing, reuse, growth and eviction."""

import random

import pytest

from needle.workers.inference.scheduling import cache as cache_module
from needle.workers.inference.scheduling.cache import BLOCK_SIZE
from needle.workers.inference.tokens import count_common_prefix
from tests.fake_kv import append_tokens, audit_cache, create_cache

PREFIX = list(range(100, 150))


def pin_and_fill(cache, tokens, parent=None):
    segment = cache.pin_conversation(parent, tokens)
    append_tokens(segment, tokens[len(segment.tokens) :])
    return segment


def add_idle_segment(cache, tokens, parent=None):
    segment = pin_and_fill(cache, tokens, parent)
    cache.release(segment)
    return segment


def pin_and_fill_prefix(cache, tokens):
    prefix = cache.pin_prefix(tokens)
    append_tokens(prefix, tokens[len(prefix.tokens) :])
    return prefix


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [([], [1], 0), ([1, 2], [1, 2, 3], 2), ([1, 2, 3], [1, 9, 3], 1), ([1], [2], 0)],
)
def test_common_length_counts_equal_leading_tokens(first, second, expected):
    assert count_common_prefix(first, second) == count_common_prefix(second, first) == expected


def test_equal_prefixes_share_one_segment_even_before_prefill():
    cache = create_cache(1000)
    first, second = cache.pin_prefix(PREFIX), cache.pin_prefix(list(PREFIX))
    assert first is second
    assert (first.tokens, first.ref_count, cache.used) == ([], 2, len(PREFIX))


def test_a_new_prefix_copies_the_tokens_that_it_shares_with_a_cached_one():
    cache = create_cache(1000)
    first = pin_and_fill_prefix(cache, PREFIX)
    second = cache.pin_prefix([*PREFIX[:20], 1, 2])
    assert second.tokens == PREFIX[:20]
    audit_cache(cache, [first, second])


def test_restore_is_called_only_for_a_new_incomplete_prefix():
    cache, restored = create_cache(1000), []
    cache.restore = restored.append
    prefix = pin_and_fill_prefix(cache, PREFIX)
    cache.pin_prefix(PREFIX)
    cache.pin_prefix(PREFIX[:10])
    cache.pin_conversation(prefix, [1, 2])
    assert restored == [prefix]


def test_a_conversation_starts_after_its_parent_and_holds_a_reference_to_it():
    cache = create_cache(1000)
    prefix = pin_and_fill_prefix(cache, PREFIX)
    segment = pin_and_fill(cache, [1, 2, 3], prefix)
    assert (segment.start, segment.end, prefix.ref_count) == (50, 53, 2)
    cache.release(segment, keep=False)
    assert (list(cache.segments), prefix.ref_count) == ([prefix], 1)


def test_a_later_turn_extends_its_idle_segment_in_place():
    cache = create_cache(1000)
    segment = add_idle_segment(cache, [1, 2, 3])
    assert cache.pin_conversation(None, [1, 2, 3, 4]) is segment
    assert cache.used == BLOCK_SIZE


def test_a_pinned_segment_is_copied_and_not_extended():
    cache = create_cache(1000)
    original = pin_and_fill(cache, [1, 2, 3])
    fork = cache.pin_conversation(None, [1, 2, 3, 4])
    assert fork is not original
    assert fork.tokens == [1, 2, 3]
    audit_cache(cache, [original, fork])


def test_the_last_token_is_never_served_from_the_cache():
    cache = create_cache(1000)
    add_idle_segment(cache, [1, 2, 3])
    assert cache.pin_conversation(None, [1, 2, 3]).tokens == [1, 2]


@pytest.mark.parametrize(("is_trimmable", "expected"), [(True, [1, 2, 3]), (False, [1, 2])])
def test_the_longest_usable_match_is_copied(is_trimmable, expected):
    cache = create_cache(1000, is_trimmable=is_trimmable)
    for tokens in [1, 2], [1, 2, 3, 9], [1, 8]:
        pin_and_fill(cache, tokens)
    assert cache.pin_conversation(None, [1, 2, 3, 4, 5]).tokens == expected


def test_kv_is_not_reused_under_another_parent():
    cache = create_cache(1000)
    first, second = (pin_and_fill_prefix(cache, [token] * 5) for token in (7, 8))
    add_idle_segment(cache, [1, 2, 3], first)
    assert cache.pin_conversation(second, [1, 2, 3, 4]).tokens == []


def test_an_empty_segment_is_dropped_on_release():
    cache = create_cache(1000, overhead=10)
    segment = cache.pin_conversation(None, [1])
    assert cache.used == BLOCK_SIZE + 10
    cache.release(segment)
    assert (cache.segments, cache.used, cache.peak) == ({}, 0, BLOCK_SIZE + 10)


@pytest.mark.parametrize(("capacity_blocks", "expected_blocks"), [(20, 10), (9, 9)])
def test_growth_overallocates_only_from_free_capacity(capacity_blocks, expected_blocks):
    cache = create_cache(capacity_blocks * BLOCK_SIZE)
    segment = pin_and_fill(cache, [1] * 8 * BLOCK_SIZE)
    assert cache.grow(segment, 8 * BLOCK_SIZE + 1)
    assert segment.capacity == expected_blocks * BLOCK_SIZE
    audit_cache(cache, [segment])


def test_the_least_recently_used_idle_segment_is_evicted():
    cache = create_cache(4 * BLOCK_SIZE)
    pinned = pin_and_fill(cache, [0])
    reused, _, newest = (add_idle_segment(cache, [token]) for token in (1, 2, 3))
    add_idle_segment(cache, [1, 1])
    added = pin_and_fill(cache, [4])
    assert set(cache.segments) == {pinned, reused, newest, added}


def test_an_idle_prefix_is_evicted_only_after_its_conversations():
    cache = create_cache(3 * BLOCK_SIZE)
    prefix = pin_and_fill_prefix(cache, [7] * BLOCK_SIZE)
    cache.release(prefix)
    for token in 1, 2:
        add_idle_segment(cache, [token], prefix)
    first = pin_and_fill(cache, [3] * 2 * BLOCK_SIZE)
    assert list(cache.segments) == [prefix, first]
    second = pin_and_fill(cache, [4])
    assert list(cache.segments) == [first, second]


def test_an_allocation_that_cannot_fit_evicts_nothing():
    cache = create_cache(3 * BLOCK_SIZE)
    prefix = pin_and_fill_prefix(cache, [7] * BLOCK_SIZE)
    pinned = pin_and_fill(cache, [1], prefix)
    cache.release(prefix)  # The pinned conversation still needs it.
    idle = add_idle_segment(cache, [2])
    assert cache.pin_conversation(None, [3] * (BLOCK_SIZE + 1)) is None
    assert cache.pin_prefix([4] * (BLOCK_SIZE + 1)) is None
    assert not cache.grow(pinned, 2 * BLOCK_SIZE + 1)
    assert idle in cache.segments
    audit_cache(cache, [pinned])


def test_the_soft_limit_evicts_idle_segments_but_refuses_no_allocation():
    cache = create_cache(4 * BLOCK_SIZE)
    add_idle_segment(cache, [1])
    cache.soft_limit = BLOCK_SIZE
    pinned = [pin_and_fill(cache, [token]) for token in (2, 3)]
    assert list(cache.segments) == pinned


def test_the_number_of_idle_segments_is_bounded(monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_SEGMENTS", 4)
    cache = create_cache(100 * BLOCK_SIZE)
    segments = [add_idle_segment(cache, [token]) for token in range(20)]
    # The limit is enforced before each insertion.
    assert list(cache.segments) == segments[-5:]


@pytest.mark.parametrize("is_trimmable", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_random_operations_keep_the_accounting_consistent(seed, is_trimmable):
    rng, overhead = random.Random(seed), 7 * seed
    cache = create_cache(10 * BLOCK_SIZE, is_trimmable=is_trimmable, overhead=overhead)
    pinned, refusal_count = [], 0

    def make_tokens():
        return [0] * rng.randrange(100) + rng.choices([0, 1], k=rng.randint(1, 3))

    for _ in range(400):
        operation = rng.choice(["prefix", "conversation", "grow", "release", "release"])
        if operation in ("prefix", "conversation"):
            tokens = make_tokens()
            if operation == "prefix":
                segment = cache.pin_prefix(tokens)
            else:
                parent = rng.choice([None, *(s for s in pinned if s.prefix_token_ids)])
                segment = cache.pin_conversation(parent, tokens)
            if segment:
                assert segment.tokens == tokens[: len(segment.tokens)]
                pinned.append(segment)
            if segment and cache.grow(segment, len(tokens)):
                append_tokens(segment, tokens[len(segment.tokens) :])
            else:
                refusal_count += 1
        elif operation == "grow" and pinned:
            segment, tokens = rng.choice(pinned), make_tokens()
            if not segment.prefix_token_ids and cache.grow(
                segment, len(segment.tokens) + len(tokens)
            ):
                append_tokens(segment, tokens)
        elif pinned:
            cache.release(pinned.pop(rng.randrange(len(pinned))), keep=rng.random() < 0.8)
        audit_cache(cache, pinned, overhead=overhead)
    assert refusal_count > 0
    for segment in pinned:
        cache.release(segment)
    whole_cache = cache.pin_prefix([2] * (cache.capacity - overhead))
    assert list(cache.segments) == [whole_cache]
