"""Needle through HTTP: `needle serve`, and a client that sends the entire history each turn."""

import json

from benchmarks.execution import RunRecord
from benchmarks.workloads import MAX_STEPS


class HttpNeedle:
    def __init__(self, client, pid):
        self.client, self.pid = client, pid

    async def warm_up(self, agent, request_count):
        await self._request_turn(agent, [{"role": "user", "content": "Hi"}], 1, RunRecord())

    async def run_request(self, request, record):
        messages, previous_calls = [{"role": "user", "content": request.query}], None
        for _ in range(MAX_STEPS + 1):
            text, calls = await self._request_turn(
                request.agent, messages, request.max_tokens, record
            )
            record.record_latency("first turn")
            parsed_calls = [
                {"name": c["function"]["name"], "arguments": json.loads(c["function"]["arguments"])}
                for c in calls
            ]
            if not parsed_calls or parsed_calls == previous_calls:
                record.text = text
                return
            record.calls += (previous_calls := parsed_calls)
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            for call, parsed in zip(calls, parsed_calls, strict=True):
                result = json.dumps(request.agent.run_tool(parsed["name"], parsed["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def _request_turn(self, agent, messages, max_tokens, record):
        system = [{"role": "system", "content": agent.system}] if agent.system else []
        tools = [{"type": "function", "function": tool} for tool in agent.tools]
        body = {"messages": system + messages, "tools": tools, "max_tokens": max_tokens}
        text, calls = "", []
        async with self.client.stream(
            "POST", "/v1/chat/completions", json=body | {"stream": True}
        ) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    delta = json.loads(line[6:])["choices"][0]["delta"]
                    text += delta.get("content", "")
                    calls += delta.get("tool_calls", [])
                    record.record_latency("first token")
                    if calls:
                        record.record_latency("first call")
        return text, calls

    async def get_counters(self):
        return {}
