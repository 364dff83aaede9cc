"""Many concurrent clients of the server, some of which are slow or disconnect early."""

import json
import operator
import random
from collections import Counter
from functools import partial
from urllib.parse import urlsplit

import anyio
import h11
import psutil

from needle import Needle
from needle.messages import Call, GenerationResult, Results, Text
from needle.model import Model
from needle.server import AccessConfig, serve

TOKEN = "stress"

BEHAVIOURS = (
    "normal",
    "normal",
    "sends slowly",
    "reads slowly",
    "disconnects sending",
    "disconnects waiting",
)


class EchoModel(Model):
    """A model that calls the first tool with the query, then streams its last input back."""

    async def generate(self, request, send):
        last_entry = request.history[-1]
        if request.tools and not isinstance(last_entry, Results):
            await send(Call(request.tools[0].name, {"text": last_entry.text}))
            return GenerationResult()
        is_result = isinstance(last_entry, Results)
        for character in last_entry.outcomes[0].text if is_result else last_entry.text[:40]:
            await anyio.sleep(0.01)
            await send(Text(character))
        return GenerationResult()


async def to_uppercase(text: str) -> str:
    await anyio.sleep(0.02)
    return text.upper()


async def send_request(stream, path, body, behaviour):
    """Return the response's status and body, or `None` if the client disconnects first."""
    connection, data = h11.Connection(h11.CLIENT), json.dumps(body).encode()
    headers = [
        ("Host", "localhost"),
        ("Authorization", f"Bearer {TOKEN}"),
        ("Content-Length", str(len(data))),
    ]
    async with stream:
        await stream.send(connection.send(h11.Request(method="POST", target=path, headers=headers)))
        await stream.send(data[:9])
        if behaviour == "disconnects sending":
            return None
        await anyio.sleep(0.3 if behaviour == "sends slowly" else 0)
        await stream.send(data[9:])
        if behaviour == "disconnects waiting":
            await anyio.sleep(0.05)
            return None
        status, response_body = None, b""
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                await anyio.sleep(0.01 if behaviour == "reads slowly" else 0)
                connection.receive_data(await stream.receive(64 if "reads" in behaviour else 65536))
            elif isinstance(event, h11.Response):
                status = event.status_code
            else:
                response_body += event.data
        return status, response_body.decode()


def iter_text(body, is_streamed):
    lines = [line[6:] for line in body.split("\n\n") if line[6:7] == "{"] if is_streamed else [body]
    for item in map(json.loads, lines):
        choice = item.get("choices", [{}])[0]
        message = choice.get("delta") or choice.get("message") or {}
        yield message.get("content") or item.get("text", "")


async def run_client(connection, index, rng, counts):
    behaviour = rng.choice(BEHAVIOURS)
    is_streamed, uses_agent_api = rng.random() < 0.5, rng.random() < 0.5
    query = f"client {index}"
    if uses_agent_api:
        path, body, expected_text = "/v1/runs", {"query": query}, query.upper()
    else:
        messages = [{"role": "user", "content": query}]
        path, body, expected_text = "/v1/chat/completions", {"messages": messages}, query
    response = await send_request(connection, path, {**body, "stream": is_streamed}, behaviour)
    if response is None:
        counts["disconnected"] += 1
    elif response[0] == 429:
        assert json.loads(response[1])["error"]["type"] == "rate_limit_error"
        counts["rejected"] += 1
    else:
        assert "".join(iter_text(response[1], is_streamed)) == expected_text, response
        counts["correct"] += 1


async def run_scenario(seed, client_count, max_requests):
    agent, rng, counts = Needle([to_uppercase], model=EchoModel()), random.Random(seed), Counter()

    def count_resources():
        return len(anyio.get_running_tasks()), psutil.Process().num_fds(), agent.statistics().runs

    async with anyio.create_task_group() as server:
        url = await server.start(
            partial(
                serve,
                agent,
                port=0,
                access_config=AccessConfig(max_requests=max_requests, token=TOKEN),
            )
        )
        await anyio.wait_all_tasks_blocked()
        initial_resources = count_resources()
        port = urlsplit(url).port
        connections = [await anyio.connect_tcp("127.0.0.1", port) for _ in range(client_count)]
        async with anyio.create_task_group() as clients:
            for index, connection in enumerate(connections):
                clients.start_soon(
                    run_client, connection, index, random.Random(rng.random()), counts
                )
        with anyio.fail_after(30):
            while any(map(operator.gt, count_resources(), initial_resources, strict=True)):  # noqa: ASYNC110
                await anyio.sleep(0.01)
        assert await agent.sessions() == []
        server.cancel_scope.cancel()
    return dict(counts)
