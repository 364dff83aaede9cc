"""The baselines. None parses SmolLM2's calls, so a minimal loop uses the model card's prompt."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx
lazy from mlx_lm import stream_generate
lazy from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
lazy from mlx_lm.utils import common_prefix_len

from benchmarks.accuracy import baseline
from benchmarks.needle_http import HttpNeedle
from benchmarks.workloads import LARGE_MODEL, MAX_STEPS, WORK_DIRECTORY
from needle.workers.inference.loading.download import locate_model
lazy from benchmarks.gguf_conversion import convert_weights
lazy from benchmarks.mlx_server import load_model

LLAMA_BINARY_DIRECTORY = WORK_DIRECTORY / "llama" / "bin"
FOLLOW_UP_PROMPT = (
    "These calls are done. Answer my request in one plain sentence, with no tool call. "
    "Only if something is still missing, make another call."
)
# The fastest settings that were found. docs/performance.md lists those that were tried.
LLAMA_FLAGS = os.environ.get("BENCH_LLAMA", "--flash-attn on").split()
OPENBLAS_PATH = LLAMA_BINARY_DIRECTORY.parent / "lib" / "libopenblas.so.0"


class Baseline:
    """An agent loop over a subclass's `stream_text(messages, max_tokens)`."""

    pid = os.getpid()

    def build_messages(self, agent, query):
        messages = [{"role": "user", "content": query}]
        if agent.tools:
            system = baseline.build_system_prompt(LARGE_MODEL, agent.tools, agent.system)
            messages.insert(0, {"role": "system", "content": system})
        return messages

    async def warm_up(self, agent, request_count):
        async for _ in self.stream_text(self.build_messages(agent, "Hi"), 1):
            pass

    async def run_request(self, request, record):
        messages, previous_calls = self.build_messages(request.agent, request.query), None
        for _ in range(MAX_STEPS + 1):
            text = ""
            async for chunk in self.stream_text(messages, request.max_tokens):
                record.record_latency("first token")
                text += chunk
                record.token_count += 1
                with suppress(ValueError):
                    json.JSONDecoder().raw_decode(text, text.index('{"name"'))
                    record.record_latency("first call")
            record.record_latency("first turn")
            calls = baseline.parse_calls(text)
            if not calls or calls == previous_calls:  # A loop would inflate its time.
                record.text = "" if "<tool_call>" in text else text
                return
            record.calls += (previous_calls := calls)
            results = [request.agent.run_tool(call["name"], call["arguments"]) for call in calls]
            lines = [
                f"{c['name']} returned: {json.dumps(r)}"
                for c, r in zip(calls, results, strict=True)
            ]
            messages.append({"role": "assistant", "content": text})
            messages.append({"role": "user", "content": "\n".join([*lines, FOLLOW_UP_PROMPT])})


class InProcessBaseline(Baseline):
    """mlx-lm's generator, with one prompt cache that is trimmed to the common prefix."""

    def __init__(self, model_directory):
        self.model, self.tokenizer = load_model(model_directory)
        self.cache, self.cached_tokens, self.forward_pass_count = None, [], 0

    async def stream_text(self, messages, max_tokens):
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        self.cache = self.cache or make_prompt_cache(self.model)
        prefix_length = common_prefix_len(self.cached_tokens, prompt[:-1])
        trim_prompt_cache(self.cache, self.cache[0].offset - prefix_length)
        self.cached_tokens = list(prompt)
        self.forward_pass_count += 2
        for step in stream_generate(
            self.model, self.tokenizer, prompt[prefix_length:], max_tokens, prompt_cache=self.cache
        ):
            self.cached_tokens.append(step.token)
            self.forward_pass_count += 1
            yield step.text

    async def get_counters(self):
        return {"passes": self.forward_pass_count}


class ServerBaseline(Baseline):
    def __init__(self, client, pid, is_llama):
        self.client, self.pid, self.is_llama = client, pid, is_llama

    async def warm_up(self, agent, request_count):
        # Each of llama-server's slots has a cache of its own.
        warm_up_slot = super().warm_up
        await asyncio.gather(
            *(warm_up_slot(agent, 1) for _ in range(request_count if self.is_llama else 1))
        )

    async def stream_text(self, messages, max_tokens):
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        async with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        if chunk := choice["delta"].get("content"):
                            yield chunk

    async def get_counters(self):
        if not self.is_llama:
            return json.loads((WORK_DIRECTORY / "counters.json").read_text())
        metrics = (await self.client.get("/metrics")).text
        return {"passes": int(float(re.search(r"(?m)^llamacpp:n_decode_total (\S+)", metrics)[1]))}


@asynccontextmanager
async def start_implementation(name, model_name, slot_count):
    """Yield a baseline or `needle serve`, ready for `slot_count` concurrent requests."""
    WORK_DIRECTORY.mkdir(exist_ok=True)
    model_directory = locate_model(model_name, lambda progress: None)
    if name == "mlx-lm":
        yield InProcessBaseline(model_directory)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if is_llama := name.startswith("llama"):
        weights_path = convert_weights(
            model_directory,
            WORK_DIRECTORY / model_name.rpartition("/")[2],
            name.split()[1],
            LLAMA_BINARY_DIRECTORY,
        )
        command = [LLAMA_BINARY_DIRECTORY / "llama-server", "-m", weights_path]
        command += ["-np", slot_count, "-c", max(6144, 2048 * slot_count)]
        command += ["--metrics", "--offline", "--no-ui", "--no-jinja", *LLAMA_FLAGS]
    elif name == "needle serve":
        command = [sys.executable, "-P", "-m", "needle", "serve", "--model", model_directory]
    else:
        command = [sys.executable, "-P", "-m", "benchmarks.mlx_server", "--model", model_directory]
        command += ["--prompt-cache-size", slot_count + 2, "--prefill-step-size", 512]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    # A cold workload must find no prefix on disk.
    shutil.rmtree(WORK_DIRECTORY / "cache", ignore_errors=True)
    environment = os.environ | {"NEEDLE_CACHE_DIR": str(WORK_DIRECTORY / "cache")}
    if is_llama and OPENBLAS_PATH.exists():
        environment["LD_PRELOAD"] = str(OPENBLAS_PATH)
    url = f"http://127.0.0.1:{port}"
    with (WORK_DIRECTORY / "server.log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *command, stdout=log, stderr=subprocess.STDOUT, env=environment
        )
    try:
        # llama-server closes a connection after a stream without a Connection: close header.
        limits = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=url, timeout=1800, limits=limits, trust_env=False
        ) as client:
            server = ServerBaseline(client, process.pid, is_llama)
            while process.returncode is None:
                with suppress(httpx.HTTPError):
                    async for _ in server.stream_text([{"role": "user", "content": "Hi"}], 1):
                        pass
                    break
                await asyncio.sleep(0.5)
            else:
                raise RuntimeError(f"{name} exited with {process.returncode}. See {log.name}.")
            yield HttpNeedle(client, process.pid) if name == "needle serve" else server
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
