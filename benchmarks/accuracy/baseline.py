"""The baseline: a plain loop on the model's own template, with no grammar and no checks."""

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from needle import Context, MLXModel
from needle.dialects import Dialect, Framing
from needle.dialects.markers import split_markers
from needle.messages import GenerationRequest, Query

MAX_STEPS = 4
_FIRST_QUERY_START = "<|im_start|>user"
_CALL_BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class _RawDialect(Dialect):
    """Passes a rendered prompt through, so that the baseline shares Needle's fast engine."""

    framing = Framing(("", ""))

    def prefix(self, system, tools):
        return split_markers(system, self.markers, prefix="")

    def query(self, query):
        return self.prefix(query.text, ())

    def turn(self, turn, after=None):
        return [turn.text]

    def results(self, results, query):
        return []

    def grammar(self):
        return "start: /(?s:.*)/"


def create_model(name, **settings):
    return MLXModel(name, dialect=_RawDialect, **settings)


@cache
def _load_tokenizer(model_name):
    return AutoTokenizer.from_pretrained(model_name)


@cache
def _load_card_prompt(model_name):
    card = Path(hf_hub_download(model_name, "README.md")).read_text()
    return re.search(r'Template\("""(.*?)"""\)', card, re.DOTALL)[1]


def build_system_prompt(model_name, tools, system):
    """Return the model card's prompt, for a model whose template does not render tools."""
    tools_json = json.dumps([{"type": "function", "function": tool} for tool in tools])
    prompt = _load_card_prompt(model_name).replace("{{ tools }}", tools_json)
    return f"{prompt}\n\n{system or ''}".strip()


def parse_calls(text):
    calls = []
    for block in _CALL_BLOCK.findall(text):
        with suppress(ValueError, TypeError, KeyError):
            value = json.loads(block)
            calls += [
                {"name": call["name"], "arguments": dict(call["arguments"])}
                for call in (value if isinstance(value, list) else [value])
            ]
    return calls


class PlainChat:
    """One conversation. `tools` are schemas, and `now` is stated in the system prompt."""

    def __init__(self, model, tools, system, now, max_new_tokens):
        self._model, self._tools, self._now = model, tools, now
        self._max_new_tokens = max_new_tokens
        self._tokenizer = _load_tokenizer(model.name)
        system = f"{system or ''}\nIt is now {now:%A %Y-%m-%d %H:%M}.".strip()
        if "tools" not in self._tokenizer.chat_template:
            system = build_system_prompt(model.name, tools, system)
        self._messages = [{"role": "system", "content": system}]

    async def complete(self, query=None):
        """Generate one turn, and return its text and its calls."""
        if query is not None:
            self._messages.append({"role": "user", "content": query})
        today = f"{self._now:%d %B %Y}"  # In place of the real date.
        date_macro = "{% macro strftime_now(format) %}" + today + "{% endmacro %}"
        prompt = self._tokenizer.apply_chat_template(
            self._messages,
            tools=[{"type": "function", "function": tool} for tool in self._tools],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
            chat_template=date_macro + self._tokenizer.chat_template,
        )
        offset, parts = prompt.index(_FIRST_QUERY_START), []

        async def collect_text(part):
            parts.append(part.text)

        history = (Query(prompt[offset:]),)
        request = GenerationRequest(prompt[:offset], (), history, self._max_new_tokens)
        await self._model.generate(request, collect_text)
        self._messages.append({"role": "assistant", "content": (text := "".join(parts))})
        return text, parse_calls(text)

    async def run(self, query, functions, deps):
        """Run the calls until the model answers. `functions` are `Tool`s by name."""
        text, calls = await self.complete(query)
        response = {"calls": [], "withheld_calls": [], "stop_reason": "done"}
        for _ in range(MAX_STEPS):
            for call in calls:
                try:
                    tool = functions[call["name"]]
                    result = tool.fn(Context(deps, ""), **tool.validate(call["arguments"]))
                    status = "ok"
                except Exception as error:
                    result, status = {"error": f"{type(error).__name__}: {error}"}, "error"
                response["calls"].append({**call, "status": status})
                content = json.dumps(result, ensure_ascii=False)
                self._messages.append({"role": "tool", "content": content})
            if not calls:
                break
            text, calls = await self.complete()
        return response | {"text": text, "stop_reason": "max_steps" if calls else "done"}
