"""The GPU workloads. Each yields rows of a label, a unit, mlx-lm's figure and Needle's."""

import copy
import random
import statistics
import time
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache

from needle.workers.inference import device
from needle.workers.inference.decoding.costs import ForwardCostModel
from needle.workers.inference.decoding.drafts import MAX_DRAFT_LENGTH, Draft
from tests import engines

REPEAT_COUNT = 5
PREFIX_LENGTH = 2000
QUERY_LENGTH = 16  # Without the template's tokens.
# On SmolLM2-1.7B, the CPU benchmark's "one call" takes 28 forward passes for 147 tokens.
TOKENS_PER_PASS = 147 / 28


class Workbench:
    """One model, which both implementations run."""

    def __init__(self, model):
        self.model = model
        self.runner = engines.create_runner(model)
        self.costs = ForwardCostModel.measure(self.runner, lambda: None)
        self.rng = random.Random(0)
        self.system = self.create_text(PREFIX_LENGTH)

    def create_text(self, token_count):
        return "".join(self.rng.choices("0123456789", k=token_count))  # A digit is one token.

    def create_request(self, max_new_tokens):
        query = self.create_text(QUERY_LENGTH)
        return engines.create_request(query, max_new_tokens, system=self.system)

    def warm_up(self, engine):
        """Prefill the prefix in `engine`, and return mlx-lm's cache of the same tokens."""
        request = self.create_request(1)
        engines.generate_turns(engine, [request])
        tokens, prefix_length = engine.prompts.encode(request)
        cache = make_prompt_cache(self.model)
        self.model(mx.array([tokens[:prefix_length]]), cache)
        mx.eval([layer.state for layer in cache])
        return cache

    def time_baseline(self, engine, request, prefix_cache=None):
        """Return the seconds to `generate_step`'s first token, and to its last."""
        tokens, prefix_length = engine.prompts.encode(request)
        prompt = mx.array(tokens[prefix_length:] if prefix_cache else tokens)
        cache, start = copy.deepcopy(prefix_cache), time.perf_counter()
        steps = generate_step(
            prompt, self.model, max_tokens=request.max_new_tokens, prompt_cache=cache
        )
        times = [time.perf_counter() - start for _ in steps]
        return times[0], times[-1]


def time_needle(engine, request):
    """Return the seconds to the engine's first token, and to its last."""
    start, times = time.perf_counter(), []

    def record_time():
        if all(sequence.output_tokens for sequence in engine.scheduler.sequences):
            times.append(time.perf_counter() - start)

    (result,) = engines.generate_turns(engine, [request], record_time)
    assert result.completion_tokens == request.max_new_tokens
    return times[0], times[-1]


def compare(run_baseline, run_needle, create_input, repeat_count=REPEAT_COUNT):
    """Run the two alternately. Return each one's medians, without a first run that compiles."""
    results = [], []
    for _ in range(1 + repeat_count):
        workload_input = create_input()
        for run, values in zip((run_baseline, run_needle), results, strict=True):
            mx.synchronize()
            values.append(run(workload_input))
    return [list(map(statistics.median, zip(*values[1:], strict=True))) for values in results]


@contextmanager
def force_tokens(engine, get_token):
    """Make the engine's output token at each index `get_token(index)`, without a wait."""
    forward, token_ids = engine.runner.forward, mx.arange(engine.runner.vocabulary_size)

    def forward_with_bias(inputs):
        (forward_input,), (sequence,) = inputs, engine.scheduler.sequences
        end = forward_input.segment.end + len(forward_input.tokens) - sequence.prompt_length + 1
        forced = [[get_token(index)] for index in range(end - forward_input.logit_count, end)]
        return mx.where(token_ids == mx.array(forced), 1000, forward(inputs))

    with patch.object(engine.runner, "forward", forward_with_bias):
        yield


def measure_decode(workbench, token_count=128):
    def compare_decoding(engine, prefix_cache):
        medians = compare(
            lambda request: workbench.time_baseline(engine, request, prefix_cache),
            lambda request: time_needle(engine, request),
            lambda: workbench.create_request(token_count),
        )
        return [1000 * (last - first) / (token_count - 1) for first, last in medians]

    engine = engines.create_engine(workbench.runner)
    yield "Decode, per token", "ms", *compare_decoding(engine, workbench.warm_up(engine))
    # Random weights repeat one token, which drafts would predict. So random letters are forced.
    engine = engines.create_engine(workbench.runner, costs=workbench.costs)
    prefix_cache = workbench.warm_up(engine)
    letters = [engine.tokenizer.encode([letter])[0] for letter in "abcdefghijklmnopqrstuvwxyz"]
    output = workbench.rng.choices(letters, k=token_count + MAX_DRAFT_LENGTH + 1)
    with force_tokens(engine, output.__getitem__):
        yield "The same, with drafts that fail", "ms", *compare_decoding(engine, prefix_cache)


def measure_prefill(workbench, token_count=4000):
    engine = engines.create_engine(workbench.runner)
    medians = compare(
        lambda request: workbench.time_baseline(engine, request),
        lambda request: time_needle(engines.create_engine(workbench.runner), request),
        lambda: engines.create_request(workbench.create_text(token_count), 1),
    )
    yield f"Prefill of {token_count:,} tokens", "ms", *(1000 * first for first, _ in medians)


def measure_batch(workbench, sequence_count=32, token_count=64):
    device.clear_buffer_cache()
    engine, weight_bytes = engines.create_engine(workbench.runner), mx.get_active_memory()
    prefix_cache = workbench.warm_up(engine)
    prefix_cache_bytes = sum(layer.nbytes for layer in prefix_cache)

    def run_baseline(requests):
        encodings = [engine.prompts.encode(request) for request in requests]
        start, idle_bytes, samples = time.perf_counter(), mx.get_active_memory(), []
        generator = BatchGenerator(
            workbench.model,
            max_tokens=token_count,
            completion_batch_size=sequence_count,
            prefill_batch_size=sequence_count,
        )
        generator.insert(
            [tokens[prefix_length:] for tokens, prefix_length in encodings],
            caches=[copy.deepcopy(prefix_cache) for _ in requests],
        )
        while generator.next_generated():
            samples.append(mx.get_active_memory() - idle_bytes)
        seconds = time.perf_counter() - start
        generator.close()
        return seconds, statistics.median(samples)

    def run_needle(requests):
        engine.reset_cache()  # The previous conversations would count as memory of this batch.
        engines.generate_turns(engine, [workbench.create_request(1)])
        start, samples = time.perf_counter(), []
        engines.generate_turns(engine, requests, lambda: samples.append(mx.get_active_memory()))
        seconds = time.perf_counter() - start
        return seconds, statistics.median(samples) - weight_bytes - prefix_cache_bytes

    baseline, needle = compare(
        run_baseline,
        run_needle,
        lambda: [workbench.create_request(token_count) for _ in range(sequence_count)],
        repeat_count=3,
    )
    label = f"{sequence_count} sequences of {token_count} tokens"
    yield label, "ms", 1000 * baseline[0], 1000 * needle[0]
    yield "Their memory, without the weights", "MiB", baseline[1] / 2**20, needle[1] / 2**20


def measure_call(workbench, token_count=40):
    engine = engines.create_engine(workbench.runner, costs=workbench.costs)
    prefix_cache = workbench.warm_up(engine)
    correct_token, incorrect_token = engine.tokenizer.encode(["1", "2"])
    # Each incorrect draft token ends a forward pass.
    error_indices = {round(n * TOKENS_PER_PASS) - 1 for n in range(1, token_count)}

    def propose_draft(decoder):
        indices = range(len(decoder.sequence.output_tokens), token_count)
        tokens = [incorrect_token if i in error_indices else correct_token for i in indices]
        return Draft(tokens, ["ngram8"] * len(tokens))

    with (
        force_tokens(engine, lambda index: correct_token),
        patch.object(engine.draft_proposer, "_propose_draft", propose_draft),
    ):
        medians = compare(
            lambda request: workbench.time_baseline(engine, request, prefix_cache),
            lambda request: time_needle(engine, request),
            lambda: workbench.create_request(token_count),
        )
    yield f"A call of {token_count} tokens", "ms", *(1000 * last for _, last in medians)


WORKLOADS = {
    "decode": measure_decode,
    "prefill": measure_prefill,
    "batch": measure_batch,
    "call": measure_call,
}
