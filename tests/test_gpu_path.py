"""What a decode step costs on a GPU: operations, waits and copies. It runs on any device."""

from itertools import count
from operator import attrgetter
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest

from needle.errors import ModelError
from needle.messages import SamplingParams, ScoreRequest
from needle.workers.inference.arrays import count_bytes
from needle.workers.inference.decoding.costs import ForwardCostModel
from needle.workers.inference.scheduling.scheduler import MAX_GPU_PREFILL_TOKENS
from tests import engines, operations, tiny
from tests.engines import create_request, generate_turns
from tests.operations import create_gpu_engine, record_device_calls, start_decoding

SAMPLING = SamplingParams(temperature=0.8, top_k=40, seed=1)
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4}


def create_engine(kind="qwen3", **options):
    return create_gpu_engine(tiny.create_model(tiny.create_config(kind)), **options)


def list_addresses(pool):
    return [np.asarray(array).ctypes.data for array in pool.arrays]


@pytest.mark.parametrize("kind", operations.ARCHITECTURES)
def test_the_operations_in_a_step_do_not_grow_with_the_batch(kind):
    baseline_count = operations.count_baseline_operations(kind)
    engine = create_gpu_engine(operations.create_deep_model(kind))
    counts = [operations.count_decode_operations(engine, size) for size in (1, 8, 32)]
    assert 0.9 * baseline_count < counts[0] <= 1.1 * baseline_count
    assert max(counts) <= 1.5 * baseline_count
    # From 64 pairs of a token and an expert, mlx-lm sorts them, with six operations in each layer.
    sorting_count = 6 * operations.LAYER_COUNT if kind in ("qwen3_moe", "gpt_oss") else 0
    assert counts[2] == counts[1] + sorting_count


def test_the_operations_of_random_sampling_do_not_grow_with_the_batch():
    engine = create_engine()
    counts = [operations.count_decode_operations(engine, n, sampling=SAMPLING) for n in (4, 16)]
    assert counts[0] == counts[1]


def test_attention_neither_casts_the_cache_nor_leaves_the_fused_kernel():
    model = tiny.create_model(tiny.create_config("llama"))
    model.set_dtype(mx.bfloat16)
    engine, attend = create_gpu_engine(model), mx.fast.scaled_dot_product_attention
    with patch.object(mx.fast, "scaled_dot_product_attention", side_effect=attend) as kernel:
        generate_turns(engine, [create_request(query, 3, system="7" * 70) for query in "abc"])
    assert kernel.call_count == len(model.layers) * engine.forward_pass_count
    assert {array.dtype for call in kernel.call_args_list for array in call.args} == {mx.bfloat16}


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
@pytest.mark.parametrize("sampling", [SamplingParams(), SAMPLING], ids=["greedy", "random"])
def test_a_step_submits_the_next_pass_and_then_waits_once(kind, sampling):
    with start_decoding(create_engine(kind), 8, sampling=sampling) as step:
        with record_device_calls() as events:
            for _ in range(3):
                step()
        assert events == ["submit", "wait"] * 3


def test_scoring_waits_once_for_all_of_its_tokens():
    engine = create_engine()
    waiting, (job,) = engines.submit_requests([ScoreRequest("", "7" * 70, ("123", "456", "78"))])
    with record_device_calls() as events:
        engine.step(waiting)
    assert (len(job.replies[0].logprobs), events.count("wait")) == (3, 1)


@pytest.mark.parametrize("costs", [None, ForwardCostModel([1, 64], [1, 40], pipelining_gain=0.3)])
def test_nine_in_ten_plain_steps_are_submitted_before_the_previous_result_is_read(costs):
    engine, is_ahead = create_engine(costs=costs), []
    forward = engine.runner.forward
    engine.runner.forward = lambda inputs: (
        is_ahead.append(inputs[0].device_token is not None) or forward(inputs)
    )
    requests = [create_request(str(n), 30 + 4 * n, sampling=SAMPLING) for n in range(4)]
    generate_turns(engine, requests)
    assert len(is_ahead) >= 42
    assert sum(is_ahead) >= 0.9 * len(is_ahead)


@pytest.mark.parametrize(
    ("kind", "sampling"), [("qwen3", SAMPLING), ("gpt_oss", SamplingParams()), ("lfm2", SAMPLING)]
)
def test_a_lookahead_that_the_grammar_rejects_is_rolled_back(kind, sampling):
    requests = [
        *(create_request(query, 20, sampling=sampling, schema=SCHEMA) for query in "ac"),
        create_request("b", 12, sampling=sampling),
    ]
    plain_engine, engine, rolled_back_counts = create_engine(kind), create_engine(kind), []
    plain_engine.is_pipelined = False
    commit = engine.runner.commit
    engine.runner.commit = lambda inputs, counts: (
        rolled_back_counts.append(counts.count(0)) or commit(inputs, counts)
    )
    for result, expected in zip(
        *(generate_turns(each, requests) for each in (engine, plain_engine)), strict=True
    ):
        assert result.token_ids == expected.token_ids
        assert result.logprobs.mean == pytest.approx(expected.logprobs.mean, abs=1e-4)
    assert sum(rolled_back_counts) > len(requests)  # More than one at the end of each turn.


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("sequence_count", [1, 3])
def test_a_decode_step_writes_the_cache_in_place(kind, sequence_count):
    engine = create_engine(kind)
    # Attention's own temporaries are larger than a tiny cache, so only the writes are measured.
    with (
        operations.count_operations(),
        start_decoding(engine, sequence_count, prefix_length=600) as step,
    ):
        (sequence, *_) = engine.scheduler.sequences
        pool = max(
            (each.pool for each in sequence.segment.kv.allocations), key=attrgetter("capacity")
        )
        for _ in range(3):
            mx.synchronize()
            mx.reset_peak_memory()
            active_bytes, addresses = mx.get_active_memory(), list_addresses(pool)
            step()
            assert list_addresses(pool) == addresses
            assert mx.get_peak_memory() - active_bytes < count_bytes(pool.arrays[0])


def test_a_prompt_is_prefilled_in_large_chunks_only_while_nothing_decodes():
    engine, token_counts = create_engine(), []
    forward = engine.runner.forward
    engine.runner.forward = lambda inputs: (
        token_counts.append(max(len(each.tokens) for each in inputs)) or forward(inputs)
    )
    with operations.count_operations():
        generate_turns(engine, [create_request("7" * 2600, 1), create_request("a", 4)])
    assert token_counts[0] > MAX_GPU_PREFILL_TOKENS - 64
    assert token_counts[1:3] == [256, 256]


def test_nan_in_one_sequence_fails_no_other_in_its_pool():
    model = tiny.create_model(tiny.create_config("qwen3"))
    engine = create_gpu_engine(model)
    requests = [create_request(query, 4, system="7" * 60) for query in "a~b"]
    expected = [result.token_ids for result in generate_turns(engine, requests[::2])]
    (damaged_token,) = engine.tokenizer.encode(["~"])
    model.model.embed_tokens.weight[damaged_token] = mx.nan
    waiting, jobs = engines.submit_requests(requests)
    for step_index in count():
        assert step_index < 50
        try:
            engine.step(waiting)
        except ModelError as error:
            assert engine.recover(error)
        if not engine.is_busy:
            break
    first, failure, last = (job.replies[-1] for job in jobs)
    assert ([first.token_ids, last.token_ids], "NaN" in str(failure)) == (expected, True)
