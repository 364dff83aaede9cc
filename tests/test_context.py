"""Sessions on tiny models: KV cache reuse, and truncation when the context is full."""

from dataclasses import replace

import pytest

from needle import MLXModel, Needle, Tool, handoff
from needle.errors import ContextLengthError
from needle.messages import GenerationRequest
from needle.workers.inference.prompting import window
from tests import tiny
from tests.helpers import add, get_roles, make_call, make_scripted_agent
from tests.tiny import force_output, format_qwen_call, get_engine


def count_prefilled_tokens(response):
    return response["usage"]["prompt_tokens"] - response["usage"]["cached_tokens"]


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is encoded for a model."""
    prompt_texts, fit = [], window.fit_to_context

    def fit_and_record(encoder, request):
        fitted = fit(encoder, request)
        prompt_texts.append(encoder._tokenizer.ll_tokenizer.decode_str(fitted[1]))
        return fitted

    monkeypatch.setattr(window, "fit_to_context", fit_and_record)
    return prompt_texts


async def test_a_later_query_and_a_fork_prefill_only_their_new_tokens(qwen, store):
    turn = f"<think>\nSums.\n</think>\n\n{format_qwen_call('add', {'a': 1, 'b': 2})}"
    async with Needle([add], model=qwen, store=store, clock=None) as agent:
        await agent.load()
        with force_output(agent, turn, "<think>\nEasy.\n</think>\n\n3", "Yes."):
            parent = agent.session()
            assert (await parent.run("the weather " * 90))["results"] == [3]
            fork = await parent.fork()
            prefill_counts = [
                count_prefilled_tokens(await session.run("hi")) for session in (parent, fork)
            ]
        statistics = agent.statistics().model
    assert max(prefill_counts) < 20
    assert (statistics.pinned_bytes, statistics.running_rows) == (0, 0)
    assert min(statistics.cache_bytes, statistics.cache_hits, statistics.cache_misses) > 0


@pytest.mark.one_loop
async def test_a_long_conversation_is_truncated_infrequently(tmp_path, store, prompts):
    model_directory = tiny.build_model(tmp_path, max_position_embeddings=600)
    async with Needle(
        [], model=model_directory, store=store, clock=None, system="Be brief."
    ) as agent:
        session = agent.session()
        prefill_counts = [
            count_prefilled_tokens(await session.run(f"query {n:03} ...", max_new_tokens=2))
            for n in range(60)
        ]
        assert len(await session.history()) == 120
    assert 2 <= sum(count > 40 for count in prefill_counts) <= 8
    assert all(text in prompts[-1] for text in ("Be brief.", "query 059", "query 054"))
    assert "query 000" not in prompts[-1]


@pytest.mark.parametrize(("step_count", "drops_steps"), [(4, False), (30, True)])
async def test_results_are_truncated_before_steps_are_dropped(
    tmp_path, prompts, step_count, drops_steps
):
    page = Tool("page", lambda n: f"<{n}>" + "7" * 1200)
    turns = [[make_call("page", n=n)] for n in range(step_count)]
    path = tmp_path / "sessions.db"
    await (
        make_scripted_agent([page], *turns, store=path)
        .session("s")
        .run("Read on.", max_steps=step_count)
    )
    async with Needle([page], model=tiny.build_model(tmp_path), store=path) as agent:
        # The request omits the final turn, as if the model were about to generate it.
        entries = (await agent._runner.registry.read("s")).entries
        request = GenerationRequest(None, (page.spec,), tuple(entries))
        await agent.load()
        visible_request, *_ = window.fit_to_context(
            get_engine(agent).prompts, replace(request, history=request.history[:-1])
        )
        history = await agent.session("s").history()
    prompt = prompts[-1]
    assert ("Read on." in prompt, f"<{step_count - 1}>{'7' * 1200}" in prompt) == (True, True)
    assert ("<0>" not in prompt, "cut here" in prompt) == (drops_steps, True)
    assert prompt.count('{"name": "page", "arguments"') == prompt.count("<tool_response>")
    assert all(len(message["result"]) > 1200 for message in history if message["role"] == "tool")
    assert (visible_request.window.start_index > 0) == drops_steps


async def test_a_session_is_usable_after_a_query_exceeds_the_context(qwen, prompts):
    async with Needle([], model=qwen, clock=None) as agent:
        session = agent.session()
        await session.run("first", max_new_tokens=2)
        with pytest.raises(ContextLengthError):
            await session.run("7" * 1_000_000)
        await session.run("third", max_new_tokens=2)
    assert "first" in prompts[-1]
    assert prompts[-1].count("<|im_start|>") == prompts[-1].count("<|im_end|>") + 1


@pytest.mark.parametrize("template", [tiny.QWEN + " ", tiny.CHATML])
async def test_a_stored_session_continues_with_a_different_tokenizer(
    qwen, tmp_path, prompts, monkeypatch, template
):
    path = tmp_path / "sessions.db"
    async with Needle([add], model=qwen, store=path) as agent:
        await agent.load()
        with force_output(agent, format_qwen_call("add", {"a": 1, "b": 2}), "The weather is 3."):
            await agent.session("s").run("go")
    monkeypatch.setattr(tiny, "TEXT", "quite other words, and so quite other tokens")
    async with Needle(
        [], model=MLXModel(tiny.build_model(tmp_path, template=template)), store=path
    ) as agent:
        await agent.session("s").run("again", max_new_tokens=2)
        assert len(get_roles(await agent.session("s").history())) == 6
    assert "The weather is 3." in prompts[-1]


async def test_the_prompt_after_a_handoff_omits_the_handoff_call(qwen, prompts):
    async with Needle([], model=qwen, system="Second.") as second:
        first = make_scripted_agent(
            [handoff(second, "over", "Hands over.")], [make_call("over")], clock=None
        )
        await first.run("Help.", max_new_tokens=1)
    assert prompts[-1].endswith(
        "Second.<|im_end|>\n<|im_start|>user\nHelp.<|im_end|>\n<|im_start|>assistant\n"
    )
