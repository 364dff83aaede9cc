"""Replay recorded turns without the weights, to count forward passes under each decoding mode."""

import time
from contextlib import ExitStack
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from benchmarks.execution import run_workload
from needle.workers.inference.decoding.constrained_sampler import ConstrainedSampler
from needle.workers.inference.decoding.costs import ForwardCostModel
from needle.workers.inference.decoding.drafts import DraftProposer

# The time of a 4-bit matrix product on an M4 Pro by token count, from ml-explore/mlx#3852.
# That report ends at 32 tokens. Above that, the time is assumed to grow linearly.
M4_COSTS = ForwardCostModel([1, 2, 4, 8, 16, 32, 64], [1, 1, 1.4, 2.8, 4.5, 4.5, 9])
# A real forward pass outlasts the event loop's submission of a probe.
FORWARD_SECONDS = 0.01


class RecordedLogits:
    """A substitute for the forward pass, whose logits select the recorded next token."""

    def __init__(self, engine, turns):
        self.token_counts = []  # Of each forward pass.
        self._vocabulary_size = engine.runner.vocabulary_size
        self._eos_token = min(engine.tokenizer.eos_token_ids)
        self._next_tokens = {}  # By the hash of the preceding tokens.
        for request, output_tokens in turns:
            tokens, _ = engine.prompts.encode(request)
            for token in *output_tokens, self._eos_token:
                self._next_tokens[hash(tuple(tokens))] = token
                tokens.append(token)

    def forward(self, inputs):
        time.sleep(FORWARD_SECONDS)
        self.token_counts.append(sum(len(each.tokens) for each in inputs))
        next_tokens = []
        for each in inputs:
            parent = each.segment.parent
            tokens = (*(parent.tokens if parent else ()), *each.segment.tokens, *each.tokens)
            for end in range(len(tokens) - each.logit_count + 1, len(tokens) + 1):
                next_tokens.append(self._next_tokens.get(hash(tokens[:end]), self._eos_token))
        if not next_tokens:
            return None
        logits = np.zeros((len(next_tokens), self._vocabulary_size), np.float32)
        logits[range(len(next_tokens)), next_tokens] = 30
        return mx.array(logits)


async def replay_workloads(needle, group):
    """Return, by workload and decoding mode, the forward pass count and its cost on an M4 Pro.

    `needle` is an `InProcessNeedle` that has run `group`. Its engine is unusable afterwards.
    """
    engine = needle.engine
    recorded = RecordedLogits(engine, needle.model.turns)
    engine.runner.forward, engine.is_pipelined = recorded.forward, False
    costs_by_mode = {
        "plain": None,
        "forced": None,
        "this device's drafts": engine.draft_proposer.costs,
        "M4's drafts": M4_COSTS,
    }
    results = {workload.name: {} for workload in group}
    for mode, costs in costs_by_mode.items():
        engine.draft_proposer = DraftProposer(engine.tokenizer, costs) if costs else None
        engine.reset_cache()
        with ExitStack() as patches:
            if mode == "plain":
                patches.enter_context(
                    patch.object(ConstrainedSampler, "get_jump_forward_tokens", return_value=[])
                )
            for workload in group:
                if workload.is_warm:
                    for request in workload.requests:
                        await needle.warm_up(request.agent, 1)
                recorded.token_counts.clear()
                await run_workload(needle, workload)
                results[workload.name][mode] = {
                    "passes": len(recorded.token_counts),
                    "m4": sum(map(M4_COSTS, recorded.token_counts)),
                }
    return results
