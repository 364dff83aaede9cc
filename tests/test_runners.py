"""The packed runner against mlx-lm's own forward pass, on every architecture that it supports."""

import random
from unittest.mock import patch

import mlx.core as mx
import pytest

from needle.workers.inference import device
from needle.workers.inference.runners import packed
from needle.workers.inference.runners.base import ForwardInput
from needle.workers.inference.runners.disk_cache import DiskCache
from needle.workers.inference.runners.kv_pool import MAX_UNUSED_POOLS, SLOT_ALIGNMENT
from needle.workers.inference.scheduling.cache import SegmentCache
from tests import engines, tiny

CONFIGS = {kind: tiny.create_config(kind) for kind in packed.ARCHITECTURES - {"gemma4"}}
CONFIGS["gemma4"] = {
    "model_type": "gemma4",
    "vocab_size": 448,
    "text_config": CONFIGS["gemma4_text"] | {"attention_k_eq_v": True},
}
CONFIGS["llama"] |= tiny.WINDOWED


def create_model(kind):
    model = tiny.create_model(CONFIGS[kind])
    for _, module in model.named_modules():
        if "sinks" in module:
            module.sinks = mx.arange(4.0)
    return model


def create_runner_and_cache(kind, monkeypatch, *, is_cpu):
    monkeypatch.setattr(device, "is_cpu", lambda: is_cpu)
    model = create_model(kind)
    assert packed.supports_model(model)
    runner = engines.create_runner(model)
    cache = SegmentCache(100_000, runner.create_kv, is_trimmable=runner.is_trimmable, overhead=0)
    return runner, cache


def append_tokens(runner, cache, segment, tokens, logit_count=0):
    assert cache.grow(segment, len(segment.tokens) + len(tokens))
    inputs = [ForwardInput(segment, tokens, logit_count)]
    logits = runner.forward(inputs)
    mx.eval(logits)
    runner.commit(inputs, [len(tokens)])
    return logits


def count_pool_slots(cache, layout_index=0):
    pools = {segment.kv.allocations[layout_index].pool for segment in cache.segments}
    return sum(pool.capacity for pool in pools)


@pytest.mark.parametrize(
    ("kind", "is_cpu"),
    [
        *((kind, False) for kind in sorted(CONFIGS)),
        *((kind, True) for kind in ("gemma4_text", "gpt_oss", "lfm2")),
    ],
)
def test_logits_equal_mlx_lms_as_sequences_join_leave_fork_and_reject_drafts(
    kind, is_cpu, monkeypatch
):
    runner, cache = create_runner_and_cache(kind, monkeypatch, is_cpu=is_cpu)
    rng = random.Random(kind)

    def create_tokens(count):
        return rng.choices(range(448), k=count)

    prefix = cache.pin_prefix(create_tokens(40))
    append_tokens(runner, cache, prefix, prefix.prefix_token_ids)
    segments = [cache.pin_conversation(parent, [0]) for parent in (prefix, None) * 2 + (prefix,)]
    observed = {segment: {} for segment in segments}  # The logits at each accepted position.

    def run_pass(*shapes):
        """Each shape has a segment's index, its token count and how many of those are valid."""
        inputs = [ForwardInput(segments[i], create_tokens(count), count) for i, count, _ in shapes]
        for each in inputs:
            assert cache.grow(each.segment, len(each.segment.tokens) + len(each.tokens))
        rows = iter(runner.forward(inputs))
        for each, (_, count, valid_count) in zip(inputs, shapes, strict=True):
            logits = [next(rows) for _ in range(count)]
            observed[each.segment].update(enumerate(logits[:valid_count], each.segment.end))
        runner.commit(inputs, [valid_count for _, _, valid_count in shapes])

    run_pass((0, 3, 3))
    run_pass((0, 1, 1))
    run_pass((2, 66, 66), (1, 5, 5), (0, 7, 2), (3, 9, 9))  # A prefill beside drafts.
    run_pass((0, 1, 1), (1, 1, 0), (2, 1, 1), (3, 1, 1))  # A lookahead that is rolled back.
    cache.release(segments[2])
    run_pass((3, 4, 1), (4, 30, 30), (1, 3, 3), (0, 2, 2))  # The idle segment leaves the pool.
    assert cache.pin_conversation(prefix, [*segments[2].tokens, 0]) is segments[2]
    segments.append(cache.pin_conversation(prefix, [*segments[4].tokens, 0]))
    observed[segments[5]] = {}
    assert segments[5].tokens == segments[4].tokens
    run_pass((5, 6, 5), (2, 1, 1), (4, 8, 3))
    run_pass((2, 1, 1))  # Alone, while others are pinned.
    for index in 0, 2, 4:
        cache.release(segments[index], keep=index == 0)
    run_pass((5, 1, 1))
    run_pass((5, 65, 65))
    run_pass((5, 1, 1), (3, 1, 1))

    texts = [(each.parent.tokens if each.parent else []) + each.tokens for each in observed]
    width = max(map(len, texts))
    reference = create_model(kind)(mx.array([text + [0] * (width - len(text)) for text in texts]))
    for expected, logits in zip(reference, observed.values(), strict=True):
        errors = mx.stack(list(logits.values())) - expected[mx.array(list(logits))]
        assert mx.abs(errors).max().item() < 1e-3


@pytest.mark.parametrize("kind", ["qwen3", "gemma4_text", "gpt_oss", "qwen3_5", "lfm2"])
def test_a_prefix_from_disk_gives_the_same_logits(kind, monkeypatch):
    tokens, logits = list(range(130)), []
    for is_restored in False, True:
        runner, cache = create_runner_and_cache(kind, monkeypatch, is_cpu=is_restored)
        disk_cache = DiskCache((kind,))
        cache.restore = disk_cache.restore
        prefix = cache.pin_prefix(tokens)
        assert (prefix.tokens == tokens) == is_restored
        if not is_restored:
            append_tokens(runner, cache, prefix, tokens)
        segment = cache.pin_conversation(prefix, [0])
        logits.append(append_tokens(runner, cache, segment, [1, 2, 3], logit_count=3))
        disk_cache.save(prefix)
    assert mx.allclose(*logits, atol=1e-4)


@pytest.mark.parametrize("is_cpu", [False, True], ids=["fused", "cascade"])
def test_a_sliding_window_stores_a_bounded_number_of_tokens(is_cpu, monkeypatch):
    runner, cache = create_runner_and_cache("llama", monkeypatch, is_cpu=is_cpu)
    segment = cache.pin_conversation(None, [0])
    for _ in range(8):
        append_tokens(runner, cache, segment, [1] * 80)
    assert count_pool_slots(cache, 0) <= SLOT_ALIGNMENT < 640 <= count_pool_slots(cache, 1)


def test_a_pool_returns_the_memory_of_evicted_sequences(monkeypatch):
    runner, cache = create_runner_and_cache("qwen3", monkeypatch, is_cpu=False)
    prefix = cache.pin_prefix([1] * 60)
    append_tokens(runner, cache, prefix, prefix.prefix_token_ids)
    segments = [cache.pin_conversation(prefix, [0]) for _ in range(16)]
    for segment in segments:
        append_tokens(runner, cache, segment, [2] * 60)
    assert 17 * 60 <= count_pool_slots(cache) <= cache.used + SLOT_ALIGNMENT
    for segment in segments:
        cache.release(segment, keep=False)
    assert count_pool_slots(cache) == SLOT_ALIGNMENT


@pytest.mark.parametrize(("token_count", "sequence_count", "tile_count"), [(1, 1, 1), (32, 6, 6)])
def test_keys_are_gathered_if_most_of_the_pool_would_be_masked(
    token_count, sequence_count, tile_count, monkeypatch
):
    runner, cache = create_runner_and_cache("qwen3", monkeypatch, is_cpu=False)
    prefix = cache.pin_prefix([1] * 10)
    append_tokens(runner, cache, prefix, prefix.prefix_token_ids)
    segments = [cache.pin_conversation(prefix, [0]) for _ in range(6)]
    for index, segment in enumerate(segments):
        append_tokens(runner, cache, segment, [index] * 150)
    inputs = [ForwardInput(each, [9] * token_count, 1) for each in segments[-sequence_count:]]
    attend = mx.fast.scaled_dot_product_attention
    with patch.object(mx.fast, "scaled_dot_product_attention", side_effect=attend) as kernel:
        logits = runner.forward(inputs)
    assert [call.args[1].shape[2] for call in kernel.call_args_list] == [256] * 2 * tile_count
    texts = [prefix.tokens + each.segment.tokens + each.tokens for each in inputs]
    assert mx.allclose(logits, create_model("qwen3")(mx.array(texts))[:, -1], atol=1e-4)


def test_only_recently_used_pools_exceed_their_share_of_the_budget(monkeypatch):
    runner, cache = create_runner_and_cache("qwen3", monkeypatch, is_cpu=False)
    for token in range(30):
        segment = cache.pin_conversation(None, [token])
        append_tokens(runner, cache, segment, [token])
        cache.release(segment)
    assert count_pool_slots(cache) <= cache.used + (1 + MAX_UNUSED_POOLS) * SLOT_ALIGNMENT
    logits = append_tokens(runner, cache, cache.pin_conversation(None, [0, 5]), [5], logit_count=1)
    assert mx.allclose(logits, create_model("qwen3")(mx.array([[0, 5]]))[:, -1], atol=1e-4)


def test_a_state_batch_is_not_kept_for_one_remaining_sequence(monkeypatch):
    runner, cache = create_runner_and_cache("lfm2", monkeypatch, is_cpu=False)
    segments = [cache.pin_conversation(None, [0]) for _ in range(4)]
    for batch in segments, segments[1:]:
        inputs = [ForwardInput(segment, [1], 0) for segment in batch]
        runner.forward(inputs)
        runner.commit(inputs, [1] * len(inputs))
    assert [len(segment.kv.state.batch.arrays[0]) for segment in segments] == [1, 3, 3, 3]
