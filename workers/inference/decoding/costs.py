"""The cost of a forward pass on this device, which determines how long drafts should be."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Self

import mlx.core as mx
import numpy as np

from needle.workers.inference import device, timing
from needle.workers.inference.runners.base import ForwardInput, Runner
from needle.workers.inference.runners.packed_kv import PackedKV
from needle.workers.inference.scheduling.cache import Segment

COST_TIME_BUDGET = 8.0  # Seconds, after which no further token count is timed.
MAX_MODEL_DRAFT_LENGTH = 8

# The most informative come first, in case the time budget is used up.
_TOKEN_COUNTS = (1, 16, 4, 64, 8, 32, 2)
# Both sides of each count at which some generation of Apple's GPUs changes its matmul or attention
# kernel, or starts another tile of 32 rows.
_GPU_TOKEN_COUNTS = (33, 12, 13, 5, 6, 9, 3, 17, 24, 25, 48, 7, 10, 14, 15, 18, 96, 128)
_MIN_MEASURED_COUNTS = 2
_PREFIX_LENGTH = 512
_BATCH_SIZE = 8
_REPEAT_COUNT = 3
_MAX_REPEATED_CPU_SECONDS = 0.1  # A longer pass on a CPU is timed once.
_PIPELINED_PASS_COUNT = 8


@dataclass(frozen=True, slots=True)
class ForwardCostModel:
    """The time of a forward pass, in any unit, as a function of its token count.

    Attributes:
        token_counts: In ascending order. `times` has the time of each, for one sequence.
        sequence_time: What each further sequence adds to a pass of the same token count.
        pipelining_gain: What a pass saves by being submitted while the previous one runs. A pass
            with drafts cannot be, since they depend on the previous token.
    """

    token_counts: Sequence[int]
    times: Sequence[float]
    sequence_time: float = 0.0
    pipelining_gain: float = 0.0

    @classmethod
    def measure(cls, runner: Runner, checkpoint: Callable[[], None]) -> Self:
        """Time forward passes of `runner`. `checkpoint` is called before each, and may raise."""
        deadline = time.perf_counter() + COST_TIME_BUDGET
        timer, is_cpu = _PassTimer(runner, checkpoint), device.is_cpu()
        timer.measure_pass(1, 1)  # The first one includes lazy initialization.
        times_by_count: dict[int, float] = {}
        for token_count in _TOKEN_COUNTS if is_cpu else _TOKEN_COUNTS + _GPU_TOKEN_COUNTS:
            if len(times_by_count) < _MIN_MEASURED_COUNTS or time.perf_counter() < deadline:
                times_by_count[token_count] = timer.measure_pass(1, token_count)
        token_counts = sorted(times_by_count)
        times = [times_by_count[count] for count in token_counts]
        # Noise only adds time, and on a CPU more tokens never cost less. On a GPU they can.
        if is_cpu:
            times = [min(times[index:]) for index in range(len(times))]
        sequence_time = pipelining_gain = 0.0
        if runner.is_packed and not is_cpu:
            pipelining_gain = max(0.0, times[0] - timer.measure_pipelined_pass())
        if runner.is_packed and _BATCH_SIZE in times_by_count and time.perf_counter() < deadline:
            extra_time = timer.measure_pass(_BATCH_SIZE, 1) - times_by_count[_BATCH_SIZE]
            sequence_time = max(0.0, extra_time / (_BATCH_SIZE - 1))
        return cls(token_counts, times, sequence_time, pipelining_gain)

    def __call__(self, token_count: int) -> float:
        counts, times = self.token_counts, self.times
        if token_count > counts[-1]:  # A larger forward pass is compute-bound, and so linear.
            slope = max(0.0, times[-1] - times[0]) / (counts[-1] - counts[0])
            return times[-1] + slope * (token_count - counts[-1])
        return float(np.interp(token_count, counts, times))

    def estimate_decode_time(self, sequence_count: int) -> float:
        """Return the time of a pipelined pass that decodes one token for each sequence."""
        pass_time = self(sequence_count) + self.sequence_time * (sequence_count - 1)
        return pass_time - self.pipelining_gain

    def choose_draft_length(
        self, probabilities: Sequence[float], base_token_count: int, sequence_count: int
    ) -> int:
        """Return the number of draft tokens that maximizes the expected time saved.

        Args:
            probabilities: The probability that each draft token is accepted, in descending order.
            base_token_count: The size of the forward pass without drafts.
        """
        gains = [
            self._estimate_gain(length, accepted_count, base_token_count, sequence_count)
            for length, accepted_count in enumerate(accumulate(probabilities, initial=0.0))
        ]
        return gains.index(max(gains))

    def choose_model_draft_length(
        self,
        draft_costs: ForwardCostModel,
        acceptance_rate: float,
        drafted_count: int,
        base_token_count: int,
        sequence_count: int,
    ) -> int:
        """Return the length of a draft model's drafts for `drafted_count` of the sequences.

        Each token of that length takes one forward pass of that model, which costs `draft_costs`.
        """
        probabilities = (acceptance_rate**index for index in range(1, MAX_MODEL_DRAFT_LENGTH + 1))
        gains = [
            self._estimate_gain(
                length * drafted_count, accepted * drafted_count, base_token_count, sequence_count
            )
            - length * draft_costs.estimate_decode_time(drafted_count)
            for length, accepted in enumerate(accumulate(probabilities, initial=0.0))
        ]
        return gains.index(max(gains))

    def _estimate_gain(
        self, draft_length: int, accepted_count: float, base_token_count: int, sequence_count: int
    ) -> float:
        """Return the time that drafts save. An accepted token saves its share of a later pass."""
        if not draft_length:
            return 0.0
        saved_time = accepted_count * self.estimate_decode_time(sequence_count) / sequence_count
        added_time = self(base_token_count + draft_length) - self(base_token_count)
        return saved_time - added_time - self.pipelining_gain


class _PassTimer:
    """Times forward passes after a shared prefix of zeros, and rolls each of them back."""

    def __init__(self, runner: Runner, checkpoint: Callable[[], None]) -> None:
        self._runner = runner
        self._checkpoint = checkpoint
        prefix = Segment(runner.create_kv(), None, tokens=[0] * _PREFIX_LENGTH)
        if isinstance(prefix.kv, PackedKV):
            prefix.kv.import_arrays(prefix.kv.create_blank_arrays(_PREFIX_LENGTH), _PREFIX_LENGTH)
        self._segments = [Segment(runner.create_kv(), prefix) for _ in range(_BATCH_SIZE)]
        self._segments[0].kv.reserve(max(_GPU_TOKEN_COUNTS))

    def measure_pass(self, sequence_count: int, token_count: int) -> float:
        """Return the seconds of a pass with `token_count` tokens for each sequence."""
        times = []
        for _ in range(_REPEAT_COUNT):
            self._checkpoint()
            times.append(timing.measure_seconds(partial(self._run, sequence_count, token_count)))
            if device.is_cpu() and times[-1] > _MAX_REPEATED_CPU_SECONDS:
                break
        return min(times)

    def measure_pipelined_pass(self) -> float:
        """Return the seconds of a pass of one token that is submitted without waiting."""
        seconds = timing.measure_seconds(
            lambda: [self._run(1, 1) for _ in range(_PIPELINED_PASS_COUNT)]
        )
        return seconds / _PIPELINED_PASS_COUNT

    def _run(self, sequence_count: int, token_count: int) -> mx.array | None:
        inputs = [
            ForwardInput(segment, [0] * token_count, logit_count=token_count)
            for segment in self._segments[:sequence_count]
        ]
        logits = self._runner.forward(inputs)
        mx.async_eval(logits)
        self._runner.commit(inputs, [0] * sequence_count)
        return logits
