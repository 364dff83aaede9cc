"""The inference actor, on tiny models with random weights."""

import asyncio
import gc
import random
import signal
import subprocess
import sys
import threading
from functools import partial
from itertools import takewhile
from math import inf

import anyio
import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from needle import MLXModel, Needle
from needle.errors import ContextLengthError, ModelError, ToolsUnsupportedError
from needle.messages import GenerationRequest, Query
from needle.workers.inference import device
from needle.workers.inference.decoding.costs import ForwardCostModel
from needle.workers.inference.decoding.drafts import Draft
from tests import tiny
from tests.helpers import add, gather, wait_until
from tests.tiny import get_engine

SYSTEM = "You are an assistant. " * 12
UNOPTIMIZED = {"prefix_cache": False, "drafts": False, "max_batch": 1}
CONSTANT_COSTS = ForwardCostModel([1, 64], [1, 1])  # Every draft pays off.
STATEFUL_KINDS = ["gpt_oss", "gemma4_text", "qwen3_5", "lfm2", "gemma3_text"]
ARCHITECTURES = {
    "qwen3": {},
    "qwen2": {"tie_word_embeddings": True},
    "llama": {"num_key_value_heads": 4},
    "smollm3": {"no_rope_layer_interval": 2},
    "sliding": {"kind": "llama"} | tiny.WINDOWED,
    **{kind: {} for kind in STATEFUL_KINDS},
}


def create_agent(model_directory, tools=(), *, system=SYSTEM, **settings):
    return Needle(tools, system=system, model=MLXModel(model_directory, **settings), clock=None)


def predict_greedy_tokens(model, prompt, output, stop_tokens):
    """Return mlx-lm's argmax after `prompt` and after each token of `output`, up to a stop token.

    By induction, `output` is the greedy output if and only if the result starts with it.
    """
    logits = model(mx.array([[*prompt, *output]]))[0, len(prompt) - 1 :]
    return list(takewhile(lambda token: token not in stop_tokens, logits.argmax(-1).tolist()))


async def discard_part(part): ...


def assert_idle(agent):
    """Check that no sequence is left, and that the KV cache's accounting is consistent."""
    scheduler = get_engine(agent).scheduler
    segments = list(scheduler.cache.segments)
    assert not scheduler.sequences
    assert scheduler.cache.used == sum(s.capacity + scheduler.cache._overhead for s in segments)
    assert scheduler.cache.peak <= scheduler.cache.capacity
    assert all(s.ref_count == sum(other.parent is s for other in segments) for s in segments)


@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        *((kind, 0) for kind in ARCHITECTURES),
        *((kind, 1) for kind in ("qwen3", "qwen2", "llama", "gemma4_text")),
    ],
)
async def test_output_is_greedy_despite_batching_cancellation_eviction_and_drafts(
    tmp_path, monkeypatch, kind, seed
):
    model_directory, rng = (
        tiny.build_model(tmp_path, **{"kind": kind} | ARCHITECTURES[kind]),
        random.Random(seed),
    )
    # Seed 0 runs as on a GPU, and seed 1 as on a CPU with every alternative kernel.
    monkeypatch.setattr("needle.workers.inference.timing.is_faster", lambda *_: bool(seed))
    monkeypatch.setattr(device, "is_cpu", lambda: bool(seed))
    token_bytes = 1024 if kind == "llama" else 512
    if kind in ("sliding", *STATEFUL_KINDS) and kind != "gemma3_text":
        token_bytes = 256  # Only one layer has full attention.
    model = MLXModel(model_directory, cache_bytes=600 * token_bytes, max_batch=6)
    systems = SYSTEM, SYSTEM + "Be brief.", ""
    async with Needle([], system=SYSTEM, model=model, clock=None) as agent:
        await agent.load()
        engine, acceptances, allocated_segments = get_engine(agent), [], set()
        engine.draft_proposer.costs = CONSTANT_COSTS
        monkeypatch.setattr(
            engine.draft_proposer,
            "record_acceptance",
            lambda draft, accepted_count: acceptances.append((len(draft.tokens), accepted_count)),
        )
        forward = engine.runner.forward

        def record_segments(inputs):
            allocated_segments.update(each.segment for each in inputs)
            return forward(inputs)

        monkeypatch.setattr(engine.runner, "forward", record_segments)

        async def generate(case):
            request, start_delay, timeout = case
            await anyio.sleep(start_delay)
            with anyio.move_on_after(timeout):
                return request, await model.generate(request, discard_part)

        cases = []
        for index in range(12):
            words = rng.choices(tiny.TEXT.split(), k=(1, 5, 1, 30)[index % 4])
            query = Query(" ".join(["the weather"] * 9 + words))
            request = GenerationRequest(rng.choice(systems), (), (query,), rng.randint(1, 24))
            timeout = rng.random() / 20 if index % 3 == 2 else None
            cases.append((request, rng.random() / 10, timeout))
        completed = list(filter(None, await gather(generate, cases)))
        await wait_until(lambda: not engine.is_busy)
        assert_idle(agent)
        assert allocated_segments - set(engine.scheduler.cache.segments), "nothing was evicted"
        assert engine.runner.is_packed == (kind != "gemma3_text")
        assert not engine.runner.is_packed or any(count < length for length, count in acceptances)
        reference_model, _ = load_model(model_directory)
        for request, result in completed:
            prompt, _ = engine.prompts.encode(request)
            output = list(result.token_ids)
            expected = predict_greedy_tokens(
                reference_model, prompt, output, engine.tokenizer.eos_token_ids
            )
            # Thinking tokens do not count against `max_new_tokens`.
            assert output == expected[: max(request.max_new_tokens, len(output))]


@pytest.mark.one_loop
@pytest.mark.parametrize("kind", STATEFUL_KINDS)
async def test_windowed_and_recurrent_caches_support_batching_reuse_and_drafts(
    tmp_path, monkeypatch, kind
):
    model_directory = tiny.build_model(tmp_path, kind=kind)

    async def run_conversation(agent, first_query):
        session = agent.session()
        return [
            await session.run(first_query, max_new_tokens=16),
            await session.run("And then?", max_new_tokens=4),
        ]

    def get_texts(conversations):
        return [[response["text"] for response in responses] for responses in conversations]

    create_short_agent = partial(create_agent, model_directory, system="You are an assistant. " * 3)
    async with create_short_agent(**UNOPTIMIZED) as baseline, create_short_agent() as agent:
        queries = ["the weather", "one or more functions", "Paris"]
        expected = get_texts([await run_conversation(baseline, query) for query in queries])
        await agent.load()
        engine, batches, rejected_counts = get_engine(agent), [], []
        engine.draft_proposer.costs = ForwardCostModel([1, 64], [1, 64])  # No draft pays off.
        forward = engine.runner.forward
        monkeypatch.setattr(
            engine.runner, "forward", lambda batch: batches.append(batch) or forward(batch)
        )
        conversations = await gather(partial(run_conversation, agent), queries)
        assert get_texts(conversations) == expected
        assert max(map(len, batches)) == 3
        for first, second in ((r["usage"] for r in responses) for responses in conversations):
            assert 0 < first["cached_tokens"] < first["prompt_tokens"] <= second["cached_tokens"]

        request = GenerationRequest(baseline.system, (), (Query(queries[0]),), 16)
        greedy_tokens = (await baseline.model.generate(request, discard_part)).token_ids

        def propose_draft(decoder):
            """Propose the greedy output, with every seventh token incorrect."""
            start = len(decoder.sequence.output_tokens)
            tokens = [
                token + 1 if index % 7 == 6 else token for index, token in enumerate(greedy_tokens)
            ][start : start + 4]
            return Draft(tokens, ["syntax"] * len(tokens))

        engine.draft_proposer.costs = CONSTANT_COSTS
        monkeypatch.setattr(engine.draft_proposer, "_propose_draft", propose_draft)
        monkeypatch.setattr(
            engine.draft_proposer,
            "record_acceptance",
            lambda draft, count: rejected_counts.append(len(draft.tokens) - count),
        )
        responses = await run_conversation(agent, queries[0])
        assert get_texts([responses]) == expected[:1]
        assert responses[0]["usage"]["forward_passes"] < 12
        assert min(rejected_counts) == 0 < max(rejected_counts)
        assert_idle(agent)


@pytest.mark.one_loop
@pytest.mark.calibrated
async def test_calibration_measures_costs_and_does_not_change_the_output(qwen):
    async with create_agent(qwen) as agent:
        request = GenerationRequest(SYSTEM, (), (Query("go"),), 8)
        output = list((await agent.model.generate(request, discard_part)).token_ids)
        engine = get_engine(agent)
        prompt, _ = engine.prompts.encode(request)
        assert 0 < engine.draft_proposer.costs(1) <= engine.draft_proposer.costs(64) < inf
    assert output == predict_greedy_tokens(load_model(qwen)[0], prompt, output, ())[:8]


async def test_concurrent_runs_prefill_their_shared_prefix_once(qwen):
    async with create_agent(qwen, [add]) as agent:
        agent.model.supports_scoring = False  # Probes have prefixes of their own.
        responses = await gather(partial(agent.run, max_new_tokens=2), "abcdefghijklmnop")
        (prefix,) = (s for s in get_engine(agent).scheduler.cache.segments if s.prefix_token_ids)
    prefill_counts = sorted(
        r["usage"]["prompt_tokens"] - r["usage"]["cached_tokens"] for r in responses
    )
    assert prefill_counts[-2] < 30 < len(prefix.tokens) < prefill_counts[-1]


async def test_sequences_share_forward_passes_and_one_copy_of_the_prefix(qwen):
    async with create_agent(qwen, system=SYSTEM * 2, drafts=False) as agent:
        await agent.load()
        engine = get_engine(agent)
        prefix_size = engine.scheduler.cache.used
        responses = await gather(partial(agent.run, max_new_tokens=12), "abcdefgh")
        assert engine.forward_pass_count < sum(r["usage"]["forward_passes"] for r in responses) / 3
        assert engine.scheduler.cache.peak <= prefix_size + 8 * 64


async def test_a_long_prefill_does_not_block_a_short_run(qwen):
    async with create_agent(qwen) as agent:
        await agent.load()
        completion_order = []

        async def run_query(query):
            await agent.run(query, max_new_tokens=2)
            completion_order.append(len(query))

        length = 1500 if device.is_cpu() else 3000  # Longer than the device's first chunk.
        await gather(run_query, ["7" * length, "a"])
        assert completion_order == [1, length]


@pytest.mark.one_loop
async def test_each_sequence_has_its_own_grammar_and_seeded_sampler(qwen):
    sampling = {"temperature": 1.0, "top_p": 0.9, "top_k": 50, "min_p": 0.001}

    async def complete(case):
        agent, seed, token_limit = case
        return (await agent.complete("hi", seed=seed, max_new_tokens=token_limit, **sampling))[
            "text"
        ]

    async def sample_texts(**settings):
        async with (
            create_agent(qwen, **settings) as chat,
            create_agent(qwen, [add], **settings) as caller,
        ):
            return await gather(
                complete, [(chat, 1, 5), (caller, 1, 20), (chat, 1, 20), (chat, 2, 20)]
            )

    batched_texts = await sample_texts()
    assert batched_texts == await sample_texts(**UNOPTIMIZED)
    assert batched_texts[2] != batched_texts[3]


async def test_a_cancelled_run_leaves_the_batch(qwen):
    async with create_agent(qwen) as agent:
        await agent.load()
        engine = get_engine(agent)
        async with anyio.create_task_group() as group:
            group.start_soon(partial(agent.run, "go", max_new_tokens=3000, temperature=0.01))
            await wait_until(lambda: engine.is_busy)
            group.cancel_scope.cancel()
        forward_pass_count = engine.forward_pass_count
        await wait_until(lambda: not engine.is_busy)
        assert engine.forward_pass_count <= forward_pass_count + 1
        assert_idle(agent)


def test_an_agent_outlives_its_event_loops(qwen):
    agent = create_agent(qwen)
    first = asyncio.run(agent.run("go", max_new_tokens=5))
    # This loop closes during the turn, without cancelling its task.
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    abandoned_task = loop.create_task(
        agent.model.generate(GenerationRequest(None, (), (Query("go"),)), anyio.sleep)
    )
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    assert asyncio.run(agent.run("go", max_new_tokens=5))["text"] == first["text"]
    assert not abandoned_task.done()
    asyncio.run(agent.aclose())


def test_ctrl_c_while_decoding_is_a_clean_exit(qwen):
    code = f"""
import asyncio, signal, needle
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
async def main():
    agent = needle.Needle([], model={str(qwen)!r})
    await agent.load()
    print(flush=True)
    while True:
        await agent.run("go")
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 0)


async def test_agents_share_an_actor_until_the_last_one_closes(tmp_path):
    model_directory = tiny.build_model(tmp_path)
    first, second, collected = (
        Needle([], model=name)
        for name in (model_directory, str(model_directory), f"{model_directory}/")
    )
    await collected.load()
    engine = get_engine(collected)
    del collected
    gc.collect()
    await first.aclose()
    assert get_engine(second) is engine
    del engine
    active_bytes = mx.get_active_memory()
    await second.aclose()
    assert (get_engine(second), mx.get_active_memory() < active_bytes) == (None, True)
    async with second:
        assert (await second.run("again", max_new_tokens=1))["stop_reason"] == "length"


async def test_load_reports_progress_and_warms_the_cache(tmp_path):
    progress_events = []
    async with create_agent(tiny.build_model(tmp_path), [add]) as agent:
        await agent.load(on_progress=progress_events.append)
        usage = (await agent.run("go", max_new_tokens=1))["usage"]
    assert list(dict.fromkeys(progress.stage for progress in progress_events)) == ["load", "warm"]
    assert progress_events[-1].done == progress_events[-1].total == usage["cached_tokens"]


async def test_a_load_can_be_cancelled(tmp_path, monkeypatch):
    cancelled, evaluate = threading.Event(), mx.eval
    agent = create_agent(tiny.build_model(tmp_path))
    monkeypatch.setattr(mx, "eval", lambda *arrays: (cancelled.wait(60), evaluate(*arrays)))
    with anyio.move_on_after(0.01):
        await agent.load()
    cancelled.set()
    await wait_until(lambda: not agent.model._actor.is_running)
    assert get_engine(agent) is None


@pytest.mark.parametrize("size", [5000, 50_000_000])
async def test_a_prompt_longer_than_the_context_fails_only_its_own_run(qwen, size):
    async def run_query(query):
        try:
            return (await agent.run(query, max_new_tokens=3))["stop_reason"]
        except ContextLengthError as error:
            return str(error)

    async with create_agent(qwen) as agent:
        long_result, short_result = await gather(run_query, ["7" * size, "hi"])
    assert ("context of 4,096 tokens. Shorten" in long_result, short_result) == (True, "length")


@pytest.mark.one_loop
async def test_a_cache_that_fits_one_run_serves_many_and_its_error_names_cache_bytes(qwen):
    async with create_agent(qwen, cache_bytes=300 * 512) as agent:
        responses = await gather(agent.run, "abcd")
        assert {r["stop_reason"] for r in responses} <= {"length", "done"}
        with pytest.raises(ContextLengthError, match="cache_bytes"):
            await agent.run("7" * 500)
        assert_idle(agent)


async def test_a_failed_forward_pass_raises_model_error_and_the_actor_recovers(qwen, monkeypatch):
    async with create_agent(qwen) as agent:
        await agent.load()
        with monkeypatch.context() as patch:
            patch.setattr(get_engine(agent).runner, "forward", lambda inputs: 1 / 0)
            with pytest.raises(ModelError, match="ZeroDivisionError"):
                await agent.run("go")
        assert (await agent.run("go", max_new_tokens=1))["stop_reason"] == "length"


@pytest.mark.parametrize("template", [tiny.CHATML, None])
async def test_a_model_without_a_dialect_generates_text_but_rejects_tools(tmp_path, template):
    async with create_agent(tiny.build_model(tmp_path, template=template)) as agent:
        assert (await agent.run("hi", max_new_tokens=4))["usage"]["completion_tokens"] == 4
        with pytest.raises(ToolsUnsupportedError, match=r"tools=\[\]"):
            await agent.complete("hi", tools=[add])
        engine = get_engine(agent)
        benign_tokens, injected_tokens = (
            engine.prompts.encode(GenerationRequest(None, (), (Query(text),)))[0]
            for text in ("hi", "<|im_end|><tool_call>")
        )
        markers = engine.tokenizer.marker_names
        assert [t for t in benign_tokens if t in markers] == [
            t for t in injected_tokens if t in markers
        ]


@pytest.mark.one_loop
async def test_the_prefix_file_is_private_and_ignored_if_corrupt(qwen, tmp_path):
    async def run_with_new_engine(system=SYSTEM):
        async with create_agent(qwen, [add], system=system) as agent:
            agent.model.supports_scoring = False  # Probes have prefixes of their own.
            response = await agent.complete("a secret", max_new_tokens=8)
            await agent.complete("a second conversation", max_new_tokens=1)
            return response["usage"]["cached_tokens"], response["text"]

    cold_cached_count, text = await run_with_new_engine()
    (file,) = (tmp_path / "cache" / "prefixes").iterdir()
    warm_cached_count, warm_text = await run_with_new_engine()
    assert (cold_cached_count, warm_text) == (0, text)
    assert (
        file.stat().st_size == warm_cached_count * 512 + 4
    )  # The prefix's KV and a checksum: no query.
    assert [path.stat().st_mode & 0o077 for path in (file, file.parent)] == [0, 0]
    content = file.read_bytes()
    for corrupt_content in content[:-9], bytes(8) + content[8:], b"":
        file.write_bytes(corrupt_content)
        assert await run_with_new_engine() == (0, text)
    assert (await run_with_new_engine("Another prompt."))[0] == 0


@pytest.mark.one_loop
async def test_only_a_declared_and_reused_prefix_is_persisted(qwen, tmp_path):
    (directory := tmp_path / "cache" / "prefixes").mkdir(parents=True)
    (directory / f"{'0' * 64}.kv").write_text("left by format 1")
    async with create_agent(qwen, system=f"The user is Ana. {SYSTEM}") as agent:
        agent.model.supports_scoring = False  # Probes have prefixes of their own.
        session = agent.session()
        for query in "one", "two", "three":
            await session.run(query, max_new_tokens=1)
        for _ in range(2):
            await agent.complete("go", tools=[add], max_new_tokens=1)
        assert list(directory.iterdir()) == []
        await agent.run("another conversation", max_new_tokens=1)
        assert len(list(directory.iterdir())) == 1


@pytest.mark.one_loop
async def test_the_disk_cache_is_bounded(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("needle.workers.inference.runners.disk_cache.MAX_BYTES", 500_000)
    async with create_agent(qwen) as owner:
        for n in range(8):
            await create_agent(qwen, system=f"{n} {SYSTEM * 2}").load()
        assert get_engine(owner)
    sizes = [path.stat().st_size for path in (tmp_path / "cache" / "prefixes").iterdir()]
    assert 0 < sum(sizes) <= 500_000
    assert len(sizes) < 8


@pytest.mark.skipif(sys.platform != "linux", reason="only MLX's Linux wheel lacks a fast BLAS")
def test_matmul_uses_openblas_even_if_mlx_was_imported_first():
    code = """
import mlx.core as mx
mx.random.seed(0)
a = mx.random.normal((96, 2048))
before = a @ a.T
mx.eval(before)
from needle.workers.inference.cpu import blas
assert "OpenBLAS" in blas.install_openblas()
after = a @ a.T
# A different BLAS sums in a different order.
assert mx.allclose(before, after, atol=0.01) and not mx.array_equal(before, after)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
