"""OpenTelemetry spans of runs, turns and tool calls."""

import subprocess
import sys

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from needle import Needle, Tool
from needle.agent.loop.tracing import CAPTURE_CONTENT_VARIABLE
from needle.errors import ModelError
from needle.messages import Call, GenerationResult
from tests.helpers import FakeModel, make_call, make_scripted_agent


@pytest.fixture
def get_spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The public setter works only once.
    monkeypatch.delenv(CAPTURE_CONTENT_VARIABLE, raising=False)
    return exporter.get_finished_spans


def index_spans_by_path(spans):
    by_id = {span.context.span_id: span for span in spans}

    def get_path(span):
        return [*get_path(by_id[span.parent.span_id]), span.name] if span.parent else [span.name]

    return {" > ".join(get_path(span)): span for span in spans}


def fail(word: str):
    raise ValueError(word)


def make_parent_agent():
    child = make_scripted_agent([fail], [make_call("fail", word="secret")]).as_tool(
        "helper", "", read_only=True
    )
    turn = [
        Call("helper", {"query": "secret"}),
        anyio.lowlevel.checkpoint,
        GenerationResult(prompt_tokens=9),
    ]
    return Needle([child], model=FakeModel(turn), system="secret")


async def test_spans_nest_across_agents_and_contain_no_content(get_spans):
    await make_parent_agent().session("s").run("secret")
    spans_by_path = index_spans_by_path(get_spans())
    child = "invoke_agent > execute_tool helper > invoke_agent helper"
    assert set(spans_by_path) == {
        "invoke_agent",
        "invoke_agent > chat custom",
        "invoke_agent > execute_tool helper",
        child,
        f"{child} > chat scripted",
        f"{child} > execute_tool fail",
    }
    assert spans_by_path[f"{child} > execute_tool fail"].attributes["error.type"] == "error"
    assert spans_by_path["invoke_agent"].attributes["gen_ai.conversation.id"] == "s"
    assert sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in get_spans()) == 9
    assert not any("secret" in span.to_json() for span in get_spans())


async def test_content_is_captured_when_enabled(get_spans, monkeypatch):
    monkeypatch.setenv(CAPTURE_CONTENT_VARIABLE, "true")
    await make_parent_agent().run("secret")
    content_keys = {
        key for s in get_spans() for key, v in s.attributes.items() if "secret" in str(v)
    }
    assert {key.removeprefix("gen_ai.") for key in content_keys} == {
        *("system_instructions", "input.messages", "output.messages"),
        *("tool.call.arguments", "tool.call.result"),
    }


async def test_error_span_records_only_the_error_type(get_spans):
    with pytest.raises(ModelError):
        await Needle([Tool(fn=fail)], model=FakeModel([ModelError("secret")])).run("go")
    assert [span.attributes["error.type"] for span in get_spans()] == ["ModelError"] * 2
    assert not any("secret" in span.to_json() for span in get_spans())


def test_run_without_a_provider_does_not_import_opentelemetry():
    code = """
import sys
from tests.helpers import make_scripted_agent
make_scripted_agent([]).run_sync("go")
assert not {"opentelemetry", "httpx", "starlette"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
