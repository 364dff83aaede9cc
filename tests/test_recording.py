"""Recording a model's evidence, and replaying it under another policy."""

import shutil

import pytest

from needle import MLXModel, Needle
from needle.agent.policy import confidence
from needle.errors import ContextLengthError, ModelError, UsageError
from needle.evaluation.recording import RecordingModel, ReplayModel
from needle.messages import Call, RoundedFloat
from tests import tiny
from tests.helpers import FakeModel, add


def summarize(response):
    calls = [*response["calls"], *response["withheld_calls"]]
    return response["text"], [(call["arguments"], call["confidence"]) for call in calls]


async def test_a_replay_needs_no_model_and_follows_a_change_of_policy(qwen, tmp_path, monkeypatch):
    path, model = tmp_path / "evidence.jsonl", MLXModel(qwen)
    async with Needle([add], model=RecordingModel(model, path)) as agent:
        await agent.load()
        turns = tiny.format_qwen_call("add", {"a": 7, "b": 5}), "12"
        with tiny.force_output(Needle([], model=model), *turns):
            recorded = summarize(await agent.run("7 + 5"))
        with pytest.raises(ContextLengthError):
            await agent.run("7" * 5000)
    shutil.rmtree(qwen)
    agent = Needle([add], model=ReplayModel(path))
    await agent.load()
    assert summarize(await agent.run("7 + 5")) == recorded
    with pytest.raises(ContextLengthError, match="4,096"):
        await agent.run("7" * 5000)
    with pytest.raises(ModelError, match=r"has no turn after '7 \+ 6'"):
        await agent.run("7 + 6")
    monkeypatch.setattr(confidence, "estimate_intent_probability", lambda evidence: 0.01)
    response = await agent.complete("7 + 5")
    (call,) = response["function_calls"] + response["withheld_calls"]
    assert call["confidence"] != recorded[1][0][1]


async def test_a_rounded_number_is_still_rounded_in_a_replay(tmp_path):
    path, model = tmp_path / "evidence.jsonl", FakeModel([Call("add", {"a": [RoundedFloat(0.1)]})])
    await Needle([add], model=RecordingModel(model, path)).complete("go")
    parts = []

    async def collect(part):
        parts.append(part)

    await ReplayModel(path).generate(model.requests[0], collect)
    assert type(parts[0].arguments["a"][0]) is RoundedFloat


def test_another_file_is_neither_replayed_nor_appended_to(tmp_path):
    (suite := tmp_path / "suite.jsonl").write_text(text := '{"query": "a", "calls": []}\n')
    for open_file in ReplayModel, lambda path: RecordingModel(FakeModel(), path):
        with pytest.raises(UsageError, match="is not a recording"):
            open_file(suite)
    assert suite.read_text() == text
    RecordingModel(FakeModel(), tmp_path / "evidence.jsonl")
    with pytest.raises(UsageError, match="a recording of custom, not of a/b"):
        RecordingModel(MLXModel("a/b"), tmp_path / "evidence.jsonl")
