"""Draft tokens from a smaller language model that has the same vocabulary."""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from needle.workers.inference.decoding.costs import MAX_MODEL_DRAFT_LENGTH, ForwardCostModel
from needle.workers.inference.decoding.sampling import Sampler, SamplingPlan
from needle.workers.inference.decoding.turn_decoder import TurnDecoder
from needle.workers.inference.runners.base import DeviceToken, ForwardInput, Runner
from needle.workers.inference.scheduling.scheduler import ScheduledSequence, Scheduler
from needle.workers.inference.scheduling.sequence import SequenceState


class DraftModel:
    """It follows the engine's sequences with a KV cache and a scheduler of its own.

    Args:
        runner: A packed runner.
        max_length: The longest sequence that fits this model's context and its cache.
        vocabulary_size: That of the engine's model. Each model may pad it with unused tokens.
    """

    def __init__(
        self,
        runner: Runner,
        costs: ForwardCostModel,
        scheduler: Scheduler,
        max_length: int,
        vocabulary_size: int,
    ) -> None:
        self.runner = runner
        self.costs = costs
        self.scheduler = scheduler
        self._max_length = max_length
        self._vocabulary_size = vocabulary_size
        self._followers: dict[SequenceState, SequenceState] = {}

    def supports_sequence(self, sequence: SequenceState) -> bool:
        size = self.runner.vocabulary_size
        has_unknown_token = size < self._vocabulary_size and max(sequence.tokens) >= size
        is_too_long = len(sequence.tokens) + MAX_MODEL_DRAFT_LENGTH > self._max_length
        return not (has_unknown_token or is_too_long)

    def remove(self, sequence: SequenceState) -> None:
        if follower := self._followers.pop(sequence, None):
            self.scheduler.remove(follower)

    def propose(self, decoders: Sequence[TurnDecoder], length: int) -> dict[TurnDecoder, list[int]]:
        """Return `length` tokens for each decoder whose sequence this model has caught up with.

        That takes `length` forward passes for the entire batch, and one wait for the device.
        """
        followed = {self._get_follower(decoder.sequence): decoder for decoder in decoders}
        batch = self.scheduler.schedule(list(followed), oom_backoff_level=0)
        ready = [each for each in batch if each.needs_sampling and self._reserve(each, length)]
        inputs = [
            ForwardInput(each.segment, each.tokens, logit_count=1 if each in ready else 0)
            for each in batch
        ]
        if not inputs:
            return {}
        logits = self.runner.forward(inputs)
        self.runner.commit(inputs, [len(each.tokens) for each in inputs])
        if logits is None:
            return {}
        ready_decoders = [followed[each.sequence] for each in ready]
        columns = [self._sample_tokens(logits, ready_decoders, 0)]
        for offset in range(1, length):
            inputs = [
                ForwardInput(each.segment, [0], 1, DeviceToken(columns[-1], row))
                for row, each in enumerate(ready)
            ]
            logits = self.runner.forward(inputs)
            assert logits is not None
            columns.append(self._sample_tokens(logits, ready_decoders, offset))
            for each in ready:
                each.segment.tokens.append(0)  # Only its position matters to the next pass.
        if length > 1:  # The next call recomputes the tokens that were accepted, in one pass.
            for each in ready:
                del each.segment.tokens[1 - length :]
            self.runner.commit(inputs, [0] * len(inputs))
        drafts = cast(list[list[int]], mx.stack(columns, axis=1).tolist())
        return dict(zip(ready_decoders, drafts, strict=True))

    def _get_follower(self, sequence: SequenceState) -> SequenceState:
        if sequence not in self._followers:  # The two share one list of tokens.
            follower = SequenceState(sequence.job, sequence.tokens, sequence.prefix_length)
            self._followers[sequence] = follower
            self.scheduler.add(follower)
        return self._followers[sequence]

    def _reserve(self, scheduled: ScheduledSequence, draft_length: int) -> bool:
        length = len(scheduled.segment.tokens) + len(scheduled.tokens) + draft_length
        return self.scheduler.cache.grow(scheduled.segment, length)

    def _sample_tokens(
        self, logits: mx.array, decoders: Sequence[TurnDecoder], offset: int
    ) -> mx.array:
        """Sample with each decoder's own seed, so that two models agree even with a temperature."""
        plan = SamplingPlan()
        for index, decoder in enumerate(decoders):
            decoder.sampler.plan_draw(plan, index, len(decoder.sequence.tokens) + offset)
        return Sampler(logits[:, : self._vocabulary_size], plan).token_ids
