"""Timing MLX computations on the current device, within a time budget."""

import math
import time
from collections.abc import Callable

import mlx.core as mx

KERNEL_TIME_BUDGET = 5.0  # Seconds, after which no further kernel is timed.
_MAX_TIME_RATIO = 0.85  # The margin keeps timing noise from selecting a candidate.
_REPEAT_COUNT = 4


class Calibration:
    """Chooses kernels by timing them, unless an earlier launch has.

    Attributes:
        choices: By name, whether each candidate kernel is faster than its baseline.
        checkpoint: Called between measurements. It may report progress, or raise to cancel.
        is_truncated: Whether a kernel was not timed, because the time budget was used up.
    """

    def __init__(
        self, choices: dict[str, bool] | None = None, checkpoint: Callable[[], None] = lambda: None
    ) -> None:
        self.choices = dict(choices or {})
        self.checkpoint = checkpoint
        self.is_truncated = False
        self._deadline = time.perf_counter() + KERNEL_TIME_BUDGET

    def choose_candidate(
        self, name: str, candidate: Callable[[], object], baseline: Callable[[], object]
    ) -> bool:
        """Return whether to use `candidate`. After the deadline, the baseline stays."""
        if name not in self.choices:
            self.checkpoint()
            is_in_time = time.perf_counter() < self._deadline
            self.is_truncated |= not is_in_time
            self.choices[name] = is_in_time and is_faster(candidate, baseline, self._deadline)
        return self.choices[name]


def measure_seconds(compute: Callable[[], object]) -> float:
    """Return the wall-clock time to call `compute` and evaluate the arrays that it returns."""
    start = time.perf_counter()
    mx.eval(compute())
    return time.perf_counter() - start


def is_faster(
    candidate: Callable[[], object], baseline: Callable[[], object], deadline: float
) -> bool:
    """Return whether `candidate` takes clearly less time. No repetition starts after `deadline`."""
    candidate_seconds = baseline_seconds = math.inf
    for _ in range(_REPEAT_COUNT):
        candidate_seconds = min(candidate_seconds, measure_seconds(candidate))
        baseline_seconds = min(baseline_seconds, measure_seconds(baseline))
        if time.perf_counter() > deadline:
            break
    return candidate_seconds < _MAX_TIME_RATIO * baseline_seconds
