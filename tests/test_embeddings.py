"""`embed` and tool retrieval, on the real all-MiniLM-L6-v2."""

import threading
from functools import partial

import anyio
import numpy as np
import pytest

from benchmarks.accuracy.data import load_large_toolset
from needle import Needle, Tool
from needle.agent.policy.probes import COMMON_PROBES
from needle.errors import ModelLoadError, UsageError
from needle.messages import Embedding, GenerationResult
from needle.model import Model
from needle.workers.inference.encoders.embedder import Embedder
from tests import tiny
from tests.helpers import gather, make_scripted_agent, wait_until

# The first four components of sentence-transformers' vectors.
REFERENCE_VECTORS = {
    "The cat sat on the mat.": [0.13024, -0.01577, -0.03672, 0.05799],
    "Héllo, 世界! 🧵": [-0.03775, 0.0811, 0.06077, -0.01801],
    "word " * 254: [-0.00812, -0.09559, -0.03867, 0.04966],
}


@pytest.fixture(scope="module")
def agent():
    scripted_agent = make_scripted_agent([])
    yield scripted_agent
    anyio.run(scripted_agent.aclose)


async def test_vectors_equal_those_of_sentence_transformers(agent):
    vectors = await agent.embed(REFERENCE_VECTORS)
    assert np.array(vectors)[:, :4] == pytest.approx(
        np.array([*REFERENCE_VECTORS.values()]), abs=1e-3
    )
    assert (np.shape(vectors)[1], np.linalg.norm(vectors[0])) == (384, pytest.approx(1))
    assert await agent.embed(next(iter(REFERENCE_VECTORS))) == pytest.approx(vectors[0], abs=1e-5)
    assert await agent.embed([]) == []


async def test_degenerate_strings_are_embedded_and_invalid_inputs_are_rejected(agent):
    assert np.isfinite(await agent.embed(["", "\ud800", " " * 100_000])).all()
    with pytest.raises(UsageError, match="limit for one vector"):
        await agent.embed("a " * 5_000_000)
    for invalid_input in b"text", None, ["a", 1]:
        with pytest.raises(UsageError, match="embed takes strings"):
            await agent.embed(invalid_input)


@pytest.mark.one_loop
@pytest.mark.parametrize("repeat_count", [30, 150])
async def test_the_end_of_a_long_text_affects_its_vector(agent, repeat_count):
    start = "The committee met to discuss the annual budget. " * repeat_count
    endings = ["Volcanoes erupt with lava and ash. " * 30, "Violins are tuned in fifths. " * 30]
    volcano, violin, query = np.array(await agent.embed([*(start + e for e in endings), "volcano"]))
    assert volcano @ query > violin @ query + 0.01
    assert np.linalg.norm(volcano) == pytest.approx(1, abs=1e-4)


async def test_callers_share_batches_and_a_long_job_blocks_no_other_request(
    agent, qwen, monkeypatch
):
    await agent.embed("warm")
    batches, unblocked = [], threading.Event()

    def embed_when_unblocked(self, texts):
        batches.append(texts)
        unblocked.wait(60)
        return [Embedding(np.array([len(text)]), 1) for text in texts]

    monkeypatch.setattr(Embedder, "__call__", embed_when_unblocked)
    async with anyio.create_task_group() as group, Needle([], model=qwen) as chat_agent:
        group.start_soon(agent.embed, ["long"] * 1000)
        await wait_until(lambda: batches)
        assert (await chat_agent.run("hi", max_new_tokens=2))["usage"]["completion_tokens"] == 2
        group.start_soon(set_when_idle, unblocked)
        assert await gather(agent.embed, ["a", "bb", "ccc"]) == [[1], [2], [3]]
    assert {*batches[1]} == {"a", "bb", "ccc", "long"}


async def set_when_idle(event):
    await anyio.wait_all_tasks_blocked()
    event.set()


async def test_a_language_model_is_rejected_as_an_embedder(qwen):
    with pytest.raises(ModelLoadError, match="not an embedding model"):
        await Needle([], embedder=qwen).embed("a")


class ToolListingModel(Model):
    """A model that returns the names of the tools in its request."""

    needs_tool_retrieval = True

    async def generate(self, request, send):
        return GenerationResult(extra={"tool_names": [tool.name for tool in request.tools]})


TOPICS = [
    "weather",
    "email",
    "music",
    "taxi",
    "pizza",
    "invoices",
    "alarms",
    "photos",
    "flights",
    "plants",
]
TOOLS = [
    Tool(f"{verb}_{topic}", lambda: None, description=f"{verb.title()} {topic}.")
    for topic in TOPICS
    for verb in ("find", "share", "delete", "rate", "order")
]


async def test_a_session_keeps_its_retrieved_tools_until_a_query_needs_others(agent):
    retrieving_agent = Needle(TOOLS, model=ToolListingModel())
    session = retrieving_agent.session()
    first = (await session.run("Get me a cab"))["tool_names"]
    assert (len(first), "order_taxi" in first) == (8, True)
    assert (await session.run("Order a taxi"))["tool_names"] == first
    third = (await session.run("Remove my photos"))["tool_names"]
    assert "delete_photos" in third and set(third) & set(first)
    assert (await (await session.fork()).run("Remove my photos"))["tool_names"] == third
    assert (await retrieving_agent.run("Get me a cab"))["tool_names"] == first


async def test_retrieval_applies_only_above_the_tool_limit(agent):
    for tools, limit, count in (TOOLS[:40], None, 40), (TOOLS, 50, 50), (TOOLS[:9], 3, 3):
        assert (
            len(
                (await Needle(tools, model=ToolListingModel(), max_tools=limit).run("Hi"))[
                    "tool_names"
                ]
            )
            == count
        )


@pytest.mark.large
@pytest.mark.one_loop
async def test_retrieval_among_300_tools_has_95_percent_recall(agent, data):
    tools, cases = load_large_toolset(data)
    responses = await gather(
        Needle(tools, model=ToolListingModel()).run, [case.query for case in cases]
    )
    hits = [
        all(call.name in response["tool_names"] for call in case.calls)
        for case, response in zip(cases, responses, strict=True)
    ]
    assert (len(tools), sum(hits) >= 0.95 * len(hits)) == (300, True)


async def test_the_prompt_before_retrieved_tools_is_cached_but_not_persisted(agent, qwen, tmp_path):
    async with Needle(TOOLS, model=qwen, system=tiny.TEXT) as retrieving_agent:
        await retrieving_agent.load()
        run_query = partial(retrieving_agent.run, max_new_tokens=1)
        first, second = [
            (await run_query(query))["usage"] for query in ("Play music", "Play music!")
        ]
    assert 100 < first["cached_tokens"] < first["prompt_tokens"] / 2 < second["cached_tokens"]
    assert len([*(tmp_path / "cache" / "prefixes").iterdir()]) == len(COMMON_PROBES)
