"""OpenTelemetry spans, by the GenAI conventions. They need the app's tracer provider."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

lazy from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, use_span

from needle.agent.sessions.conversation import Conversation, TurnState
from needle.messages import Call, Entry, GenerationRequest, Results, Turn
from needle.model import Model

CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_NO_SPAN = nullcontext()


def trace_run(
    name: str | None, model: Model, session_id: str | None
) -> AbstractContextManager[Span | None]:
    if not (tracer := _get_tracer()):
        return _NO_SPAN
    attributes = {
        **_get_model_attributes(model),
        "gen_ai.agent.name": name,
        "gen_ai.conversation.id": session_id,
    }
    return _open_span(tracer, "invoke_agent", name, attributes)


def trace_turn(
    model: Model, request: GenerationRequest, conversation: Conversation
) -> AbstractContextManager[None]:
    return (
        _open_turn_span(tracer, model, request, conversation)
        if (tracer := _get_tracer())
        else _NO_SPAN
    )


def trace_tool(call: Call, turn: TurnState) -> AbstractContextManager[None]:
    return _open_tool_span(tracer, call, turn) if (tracer := _get_tracer()) else _NO_SPAN


def _get_tracer() -> Tracer | None:
    # An app that has set a provider has imported the API, so no other app pays for the import.
    api: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(api, "get_tracer_provider"):
        return None
    provider = api.get_tracer_provider()
    return None if isinstance(provider, api.ProxyTracerProvider) else provider.get_tracer("needle")


@contextmanager
def _open_turn_span(
    tracer: Tracer, model: Model, request: GenerationRequest, conversation: Conversation
) -> Iterator[None]:
    attributes = {
        **_get_model_attributes(model),
        "gen_ai.request.max_tokens": request.max_new_tokens,
        "gen_ai.request.temperature": float(request.sampling.temperature),
    }
    with _open_span(tracer, "chat", model.name, attributes) as span:
        yield
        assert conversation.last_turn and conversation.last_turn.end
        end = conversation.last_turn.end
        result, calls = end.result, tuple(conversation.last_turn.calls.values())
        is_truncated = result.finish_reason == "length" or end.was_stopped
        reason = "length" if is_truncated else "tool_call" if calls else "stop"
        span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": result.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": result.cached_tokens,
                "gen_ai.usage.output_tokens": result.completion_tokens,
            }
        )
        if _captures_content():
            (answer,) = _serialize_messages([Turn(end.text, end.reasoning, calls)])
            content = {
                "gen_ai.system_instructions": [_make_text_part(request.system)]
                if request.system
                else [],
                "gen_ai.input.messages": _serialize_messages(request.history),
                "gen_ai.output.messages": [{**answer, "finish_reason": reason}],
            }
            span.set_attributes({key: json.dumps(value) for key, value in content.items()})


@contextmanager
def _open_tool_span(tracer: Tracer, call: Call, turn: TurnState) -> Iterator[None]:
    attributes = {
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
        "needle.confidence": call.confidence,
    }
    with _open_span(tracer, "execute_tool", call.name, attributes) as span:
        yield
        outcome = turn.outcomes.get(call.id)
        if outcome and outcome.status != "ok":
            _set_error(span, outcome.status)
        if _captures_content():
            span.set_attribute("gen_ai.tool.call.arguments", json.dumps(call.arguments))
            span.set_attribute("gen_ai.tool.call.result", outcome.text if outcome else "")


@contextmanager
def _open_span(
    tracer: Tracer, operation: str, subject: str | None, attributes: Mapping[str, Any]
) -> Iterator[Span]:
    known_attributes = {key: value for key, value in attributes.items() if value is not None}
    is_chat = operation == "chat"
    span = tracer.start_span(
        f"{operation} {subject}" if subject else operation,
        kind=SpanKind.CLIENT
        if is_chat and known_attributes["gen_ai.provider.name"] == "openai"
        else SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation, **known_attributes},
    )
    try:
        # A turn is never the current span, or a call that starts early would nest under it.
        # An exception's message may hold content, so only its type is recorded.
        with _NO_SPAN if is_chat else use_span(span, False, False, False):
            yield span
    except Exception as error:
        _set_error(span, type(error).__name__)
        raise
    finally:
        span.end()


def _set_error(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _get_model_attributes(model: Model) -> dict[str, str]:
    return {"gen_ai.provider.name": model.provider, "gen_ai.request.model": model.name}


def _captures_content() -> bool:
    return os.environ.get(CAPTURE_CONTENT_VARIABLE, "").lower() in (
        "true",
        "span_only",
        "span_and_event",
    )


def _serialize_messages(history: Sequence[Entry]) -> list[dict[str, Any]]:
    messages = []
    for entry in history:
        parts: list[dict[str, Any]]
        if isinstance(entry, Results):
            role = "tool"
            parts = [
                {"type": "tool_call_response", "id": o.call.id, "response": o.text}
                for o in entry.outcomes
            ]
        elif isinstance(entry, Turn):
            role, parts = "assistant", [_make_text_part(entry.text)] if entry.text else []
            parts += [
                {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments}
                for c in entry.calls
            ]
        else:
            role, parts = "user", [_make_text_part(entry.text)]
        messages.append({"role": role, "parts": parts})
    return messages


def _make_text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}
