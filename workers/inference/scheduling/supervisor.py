"""The response to a failed forward pass. It never calls the model."""

import re
from collections import deque
from collections.abc import Sequence

from needle.workers.inference.scheduling.sequence import SequenceState

MAX_RESTARTS = 16
RESTART_WINDOW = 256  # The forward passes within which restarts count against `MAX_RESTARTS`.
MAX_OOM_BACKOFF_LEVEL = 8

# MLX has no exception class for it. These are the messages of its allocators, and of Metal.
_OUT_OF_MEMORY = re.compile(r"\[(metal::)?malloc\w*\]|Insufficient Memory")


class Supervisor:
    def __init__(self) -> None:
        self.restart_count = 0
        # How many times the batch size, the prefill chunk and the idle cache are halved.
        self.oom_backoff_level = 0
        self._recent_restarts: deque[int] = deque(maxlen=MAX_RESTARTS + 1)
        self._last_backoff_change = 0  # These two are values of the forward pass count.

    def isolate_failure(
        self, error: BaseException, batch: Sequence[SequenceState], forward_pass_count: int
    ) -> Sequence[SequenceState] | None:
        """Return the sequences that must fail, or `None` if there were too many restarts.

        The others are retried one at a time. A sequence fails only if its isolated retry fails.
        """
        self.restart_count += 1
        is_out_of_memory = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))
        if is_out_of_memory and self.oom_backoff_level < MAX_OOM_BACKOFF_LEVEL:
            self.oom_backoff_level += 1
            self._last_backoff_change = forward_pass_count
            return ()
        restarts = self._recent_restarts
        restarts.append(forward_pass_count)
        if len(restarts) > MAX_RESTARTS and forward_pass_count - restarts[0] <= RESTART_WINDOW:
            return None
        if len(batch) == 1 and batch[0].needs_isolated_retry:
            return batch
        for sequence in batch:
            sequence.failed_length = len(sequence.tokens)
        return ()

    def record_completion(self, forward_pass_count: int) -> None:
        """Reduce the backoff only when a request ends, so that some end under steady pressure."""
        elapsed = forward_pass_count - self._last_backoff_change
        if self.oom_backoff_level and elapsed >= RESTART_WINDOW:
            self.oom_backoff_level -= 1
            self._last_backoff_change = forward_pass_count
