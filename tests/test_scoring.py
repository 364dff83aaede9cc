"""`MLXModel.score` on tiny models, against mlx-lm's log probabilities."""

import threading
from contextlib import asynccontextmanager
from functools import partial

import anyio
import mlx.core as mx
import pytest
from mlx_lm.utils import load_model
from tokenizers import Tokenizer

from needle import MLXModel, Needle
from needle.errors import ContextLengthError, ModelError, QueueFullError, UsageError
from needle.messages import ScoreRequest
from needle.workers.inference import actor
from needle.workers.inference.decoding.drafts import MAX_DRAFT_LENGTH
from tests import tiny
from tests.helpers import gather, wait_until
from tests.test_inference import assert_idle
from tests.tiny import get_engine

PREFIX = "Is this right? " * 6
PROMPT = "the weather in"
LONG_CONTINUATION = "0123456789" * 6  # Each digit is one token.
SHORT_REQUEST = ScoreRequest("", PROMPT, ("1", "2"))


@asynccontextmanager
async def load_agent(model_directory, **settings):
    async with Needle([], model=MLXModel(model_directory, **settings), clock=None) as agent:
        await agent.load()
        yield agent


def compute_expected_logprobs(model_directory, request):
    model, _ = load_model(model_directory)
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    prefix, prompt = (tokenizer.encode(text).ids for text in (request.prefix, request.prompt))
    totals = []
    for continuation in request.continuations:
        tokens = prefix + tokenizer.encode(request.prompt + continuation).ids
        logits = model(mx.array([tokens]))[0]
        logprobs = (logits - mx.logsumexp(logits, axis=-1, keepdims=True)).tolist()
        positions = range(len(prefix + prompt), len(tokens))
        totals.append(sum(logprobs[position - 1][tokens[position]] for position in positions))
    return pytest.approx(totals, abs=1e-3)


def block_forward_passes(agent):
    """Return a semaphore that each forward pass acquires, and the list of those that started."""
    runner, permits, batches = get_engine(agent).runner, threading.Semaphore(0), []
    forward = runner.forward

    def forward_when_permitted(inputs):
        batches.append(inputs)
        permits.acquire(timeout=60)
        return forward(inputs)

    runner.forward = forward_when_permitted
    return permits, batches


@pytest.mark.one_loop
@pytest.mark.parametrize("prefix", [PREFIX, "Hi. ", ""], ids=["shared", "copied", "empty"])
@pytest.mark.parametrize(
    ("kind", "is_packed"), [("qwen3", True), ("lfm2", True), ("gemma3_text", False)]
)
async def test_logprobs_equal_those_of_mlx_lm(tmp_path, kind, is_packed, prefix):
    model_directory = tiny.build_model(tmp_path, kind=kind)
    continuations = (" Paris", "1", " Paris is sunny", "123", "124", "1", "🧵", LONG_CONTINUATION)
    request = ScoreRequest(prefix, PROMPT, continuations)
    async with load_agent(model_directory) as agent:
        result = await agent.model.score(request)
        engine = get_engine(agent)
        assert engine.runner.is_packed == is_packed
        assert len(engine.tokenizer.encode([LONG_CONTINUATION])) > MAX_DRAFT_LENGTH + 1
        assert_idle(agent)
    assert list(result.logprobs) == compute_expected_logprobs(model_directory, request)


@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
async def test_with_an_empty_prompt_the_continuations_follow_the_prefix(tmp_path, kind):
    model_directory = tiny.build_model(tmp_path, kind=kind)
    request = ScoreRequest(PREFIX, "", ("1", "23"))
    async with load_agent(model_directory) as agent:
        result = await agent.model.score(request)
    assert list(result.logprobs) == compute_expected_logprobs(model_directory, request)


async def test_only_the_prefix_stays_cached_and_a_later_request_takes_one_forward_pass(qwen):
    request = ScoreRequest(PREFIX, PROMPT, ("1", "2345"))
    async with load_agent(qwen) as agent:
        first, second = [await agent.model.score(request) for _ in range(2)]
        assert all(s.prefix_token_ids for s in get_engine(agent).scheduler.cache.segments)
    assert (first.forward_passes, second.forward_passes) == (2, 1)
    assert second.logprobs == pytest.approx(first.logprobs, abs=1e-4)


@pytest.mark.one_loop
async def test_continuations_that_do_not_fit_the_cache_together_are_scored_sequentially(qwen):
    request = ScoreRequest(PREFIX, PROMPT, tuple(f"{n}{LONG_CONTINUATION}" for n in range(4)))
    async with load_agent(qwen, cache_bytes=256 * 512) as agent:
        result = await agent.model.score(request)
        assert_idle(agent)
    assert list(result.logprobs) == compute_expected_logprobs(qwen, request)


async def test_an_invalid_request_raises_and_the_next_one_succeeds(qwen):
    cases = [
        (ScoreRequest("", PROMPT, ()), UsageError, "non-empty strings"),
        (ScoreRequest("", PROMPT, ("1", "")), UsageError, "non-empty strings"),
        (ScoreRequest("", "", ("1",)), UsageError, "no token before"),
        (ScoreRequest("", "7" * 4096, ("1",)), ContextLengthError, "4,097 tokens"),
    ]
    async with load_agent(qwen) as agent:
        for request, error_type, message in cases:
            with pytest.raises(error_type, match=message):
                await agent.model.score(request)
        assert len((await agent.model.score(SHORT_REQUEST)).logprobs) == 2


async def test_a_failed_forward_pass_raises_model_error_and_frees_every_sequence(qwen):
    async with load_agent(qwen) as agent:
        engine = get_engine(agent)
        engine.runner.forward = lambda inputs: 1 / 0
        with pytest.raises(ModelError, match="ZeroDivisionError"):
            await agent.model.score(ScoreRequest("", PROMPT, ("12", "34", "56")))
        await wait_until(lambda: not engine.is_busy)
        assert_idle(agent)


async def test_a_cancelled_request_gets_no_further_forward_pass(qwen):
    async with load_agent(qwen) as agent:
        permits, batches = block_forward_passes(agent)
        async with anyio.create_task_group() as group:
            group.start_soon(agent.model.score, ScoreRequest("", "7" * 1000, ("12", "34")))
            await wait_until(lambda: batches)
            group.cancel_scope.cancel()
        permits.release(1000)
        await wait_until(lambda: not get_engine(agent).is_busy)
        assert len(batches) == 1
        assert_idle(agent)


async def test_a_score_request_joins_the_next_forward_pass_despite_a_full_batch_and_queue(
    qwen, monkeypatch
):
    monkeypatch.setattr(actor, "MAX_QUEUED_JOBS", 3)
    async with load_agent(qwen, max_batch=1, drafts=False) as agent:
        permits, batches = block_forward_passes(agent)
        run = partial(agent.run, "go", max_new_tokens=50)

        async def permit_two_forward_passes():
            await wait_until(lambda: agent.statistics().model.queued_rows == 4)
            permits.release(2)  # The one that is blocked, and the next.

        async with anyio.create_task_group() as group:
            group.start_soon(run)
            await wait_until(lambda: batches)
            for _ in range(3):
                group.start_soon(run)
            await wait_until(lambda: agent.statistics().model.queued_rows == 3)
            group.start_soon(permit_two_forward_passes)
            with anyio.fail_after(30):
                result = await agent.model.score(SHORT_REQUEST)
            statistics = agent.statistics().model
            group.cancel_scope.cancel()
        permits.release(1000)
    assert (result.forward_passes, statistics.running_rows, statistics.queued_rows) == (1, 1, 3)


async def test_a_request_beyond_max_queued_jobs_raises_queue_full_error(qwen, monkeypatch):
    monkeypatch.setattr(actor, "MAX_QUEUED_JOBS", 2)
    async with load_agent(qwen, max_batch=1) as agent:
        permits, batches = block_forward_passes(agent)
        run = partial(agent.run, max_new_tokens=2)
        async with anyio.create_task_group() as group:
            group.start_soon(run, "running")
            await wait_until(lambda: batches)
            group.start_soon(gather, run, ["first in queue", "second in queue"])
            await wait_until(lambda: agent.statistics().model.queued_rows == 2)
            with pytest.raises(QueueFullError, match="already has 2 queued requests"):
                await run("rejected")
            permits.release(1000)
        assert (await run("accepted"))["stop_reason"] == "length"
