"""Counting the operations that a GPU would launch, and the host's waits, on any device."""

import io
import re
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step

from needle.workers.inference import device
from needle.workers.inference.arrays import list_arrays
from tests import engines, tiny

# These only describe a buffer, and launch nothing.
VIEWS = {
    *("Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"),
    *("StopGradient", "Transpose", "Unflatten"),
}
LAYER_COUNT = 12  # Real models have more, so the operations around the layers weigh less there.
ARCHITECTURES = {
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_5": {"full_attention_interval": 4},
    "gemma4_text": {"layer_types": tiny.WINDOWED["layer_types"] * 6, "num_kv_shared_layers": 4},
    "gpt_oss": {"layer_types": tiny.WINDOWED["layer_types"] * 6},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 4},
}
_NODE = re.compile(r'label ="(\w+)", shape=rectangle')


@contextmanager
def count_operations():
    """Yield a counter of the operations that are submitted, by name.

    Each fused kernel becomes one operation, whose values are meaningless.
    """
    operations = Counter()

    def record_graph(evaluate, *trees):
        if arrays := list_arrays(trees):
            graph = io.StringIO()
            mx.export_to_dot(graph, *arrays)
            operations.update(name for name in _NODE.findall(graph.getvalue()) if name not in VIEWS)
        evaluate(*trees)

    def run_fused_kernel(x, *arguments, **options):
        other_inputs = list_arrays([arguments, options])
        return mx.tanh(mx.depends([x], other_inputs)[0] if other_inputs else x)

    with ExitStack() as patches:
        for name in "rope", "rms_norm", "scaled_dot_product_attention":
            patches.enter_context(patch.object(mx.fast, name, run_fused_kernel))
        for name in "eval", "async_eval":
            patches.enter_context(patch.object(mx, name, partial(record_graph, getattr(mx, name))))
        yield operations


@contextmanager
def record_device_calls():
    """Yield a list that gets "submit" for each `async_eval`, and "wait" for each blocking call."""
    events, monitoring = [], sys.monitoring
    conversions = int, float, bool, np.array, np.asarray

    # The methods of `mx.array` cannot be patched, so calls are observed by the interpreter.
    def record_call(code, offset, function, argument):
        is_read = isinstance(getattr(function, "__self__", None), mx.array) or isinstance(
            argument, mx.array
        )
        is_read = is_read and (
            getattr(function, "__name__", None) in ("item", "tolist")
            or any(function is each for each in conversions)
        )
        if function is mx.async_eval:
            events.append("submit")
        elif is_read or function is mx.eval or function is mx.synchronize:
            events.append("wait")

    monitoring.use_tool_id(monitoring.PROFILER_ID, "device calls")
    try:
        monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.CALL, record_call)
        monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.CALL)
        yield events
    finally:
        monitoring.free_tool_id(monitoring.PROFILER_ID)


def create_deep_model(kind):
    model = tiny.create_model(
        tiny.create_config(kind, num_hidden_layers=LAYER_COUNT, **ARCHITECTURES[kind])
    )
    mx.eval(model.parameters())
    return model


def count_baseline_operations(kind):
    """Return the number of operations in one step of mlx-lm's `generate_step`."""
    with count_operations() as operations:
        steps = generate_step(mx.array([1]), create_deep_model(kind))
        next(steps)
        operations.clear()
        next(steps)
    return operations.total()


def create_gpu_engine(model, **options):
    """Return an engine that takes a GPU's code path, with MLX's default kernels."""
    with (
        patch.object(device, "is_cpu", return_value=False),
        patch("needle.workers.inference.timing.is_faster", return_value=False),
    ):
        return engines.create_engine(engines.create_runner(model), **options)


@contextmanager
def start_decoding(engine, sequence_count, *, prefix_length=50, **options):
    """Prefill sequences of different lengths on a shared prefix, and yield the engine's step."""
    requests = [
        engines.create_request("7" * (1 + index % 3), 999, system="7" * prefix_length, **options)
        for index in range(sequence_count)
    ]
    waiting, jobs = engines.submit_requests(requests)
    while waiting or not all(sequence.output_tokens for sequence in engine.scheduler.sequences):
        engine.step(waiting)
    yield partial(engine.step, waiting)
    assert len(engine.scheduler.sequences) == sequence_count
    for job in jobs:
        job.replies.closed = True
    engine.step(waiting)


def count_decode_operations(engine, sequence_count, **options):
    """Return the number of operations in a step that decodes `sequence_count` sequences.

    It is the lesser of two steps, because an occasional one also enlarges the KV pool.
    """
    counts = []
    with (
        count_operations() as operations,
        start_decoding(engine, sequence_count, **options) as step,
    ):
        for _ in range(2):
            operations.clear()
            step()
            counts.append(operations.total())
    return min(counts)
