"""A sequence as the scheduler sees it: its tokens, its KV cache and its priority."""

from dataclasses import dataclass
from typing import Any

from needle.workers.inference.jobs import Job
from needle.workers.inference.scheduling.cache import Segment


@dataclass(eq=False)
class SequenceState:
    """The state of one sequence in the batch. A decoder appends to `tokens`.

    Attributes:
        prefix_length: How many tokens of the prompt are a prefix that other sequences share.
        keeps_cache: Whether the KV of the tokens after the prefix stays cached when it ends.
        prefix: The pinned segment of the shared prefix.
        segment: The pinned segment of the remaining tokens.
        priority_key: The sequence with the lowest key gets memory first.
        failed_length: The length of `tokens` when a forward pass with this sequence last failed.
        computed_token_count: How many prompt tokens were prefilled for it, and not found cached.
    """

    job: Job[Any]
    tokens: list[int]
    prefix_length: int
    keeps_cache: bool = True
    prefix: Segment | None = None
    segment: Segment | None = None
    priority_key: int = 0
    failed_length: int | None = None
    computed_token_count: int = 0
    forward_pass_count: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def cached_token_count(self) -> int:
        """How many prompt tokens needed no prefill. Recomputed tokens count against it."""
        return max(0, self.prompt_length - self.computed_token_count)

    @property
    def needs_isolated_retry(self) -> bool:
        """Whether it has not advanced since a failed forward pass, which it may have caused."""
        return self.failed_length == len(self.tokens)
