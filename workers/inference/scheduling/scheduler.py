"""Which sequences are in the next forward pass, with which tokens. It never calls the model."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass

from needle.workers.inference.scheduling.cache import Segment, SegmentCache
from needle.workers.inference.scheduling.sequence import SequenceState

MAX_PREFILL_TOKENS = 256  # In one forward pass, over all sequences.
MAX_GPU_PREFILL_TOKENS = 2048  # The same on a GPU, in a pass that delays no sequence's decoding.
MAX_COPIED_PREFIX_LENGTH = 48  # A prefix this short is cheaper to copy than to attend to apart.
INTERACTIVE_WEIGHT = 4  # The time of interactive sequences per unit of background time.
BACKGROUND_DELAY = 512  # Forward passes during which a background sequence yields to newer ones.
_FORWARD_PASS_OVERHEAD = 16  # In tokens that take as long.


@dataclass(slots=True)
class ScheduledSequence:
    """The `tokens` to compute into `segment`. With `needs_sampling`, they end the sequence."""

    sequence: SequenceState
    segment: Segment
    tokens: list[int]
    needs_sampling: bool

    @property
    def is_prefill(self) -> bool:
        return self.segment.end < self.sequence.prompt_length


class Scheduler:
    """Memory goes to the oldest sequence first. Any one sequence fits, so all of them finish.

    Args:
        max_batch: The limit on active sequences of each priority.
        keeps_cache: Whether KV stays cached after its sequence has ended.
        shares_prefixes: Whether the runner can attend to a prefix in a separate segment.
        max_prefill_tokens: The prefill budget of a forward pass while no sequence is decoding.
    """

    def __init__(
        self,
        cache: SegmentCache,
        max_batch: int,
        *,
        keeps_cache: bool,
        shares_prefixes: bool,
        max_prefill_tokens: int = MAX_PREFILL_TOKENS,
    ) -> None:
        self._max_prefill_tokens = max_prefill_tokens
        self.cache = cache
        self.sequences: list[SequenceState] = []  # Sorted by `priority_key`.
        self._max_batch = max_batch
        self._keeps_cache = keeps_cache
        self._shares_prefixes = shares_prefixes
        self._forward_pass_count = 0
        self._background_deficit = 0  # The cost of interactive passes since a background pass.

    def add(self, sequence: SequenceState) -> None:
        sequence.priority_key = self._forward_pass_count
        if sequence.job.priority == "background":
            sequence.priority_key += BACKGROUND_DELAY
        insort(self.sequences, sequence, key=lambda each: each.priority_key)

    def remove(self, sequence: SequenceState) -> None:
        self.sequences.remove(sequence)
        self._release(sequence)

    def replace_cache(self, cache: SegmentCache) -> None:
        """Switch to an empty cache. Each sequence keeps its tokens, and recomputes their KV."""
        self.cache = cache
        for sequence in self.sequences:
            sequence.prefix = sequence.segment = None

    def select_active(self, oom_backoff_level: int) -> list[SequenceState]:
        """Return the sequences that may pin memory, and unpin all others.

        A sequence that needs an isolated retry runs alone. One that skips the queue does not count
        against the batch size, except after an out-of-memory error.
        """
        active = [each for each in self.sequences if each.needs_isolated_retry][:1]
        if not active:
            batch_size = max(1, self._max_batch >> oom_backoff_level)
            counts: Counter[str] = Counter()
            for sequence in self.sequences:
                if sequence.job.skips_queue and not oom_backoff_level:
                    active.append(sequence)
                elif counts[sequence.job.priority] < batch_size:
                    counts[sequence.job.priority] += 1
                    active.append(sequence)
        for sequence in set(self.sequences).difference(active):
            self._release(sequence)
        return active

    def schedule(
        self, active: list[SequenceState], oom_backoff_level: int
    ) -> list[ScheduledSequence]:
        """Allocate KV cache for `active`, and return the batch of the next forward pass."""
        self._forward_pass_count += 1
        self.cache.soft_limit = self.cache.capacity >> oom_backoff_level
        batch: dict[Segment, ScheduledSequence] = {}
        for index, sequence in enumerate(active):
            segment = self._allocate_segment(sequence)
            while not segment and self._preempt(active[index + 1 :]):
                segment = self._allocate_segment(sequence)
            if not segment:
                break  # Later sequences wait too, or a long one could starve.
            if segment.prefix_token_ids is None:
                tokens = sequence.tokens[segment.end :]
                batch[segment] = ScheduledSequence(sequence, segment, tokens, needs_sampling=True)
            elif segment not in batch and (
                tokens := segment.prefix_token_ids[len(segment.tokens) :]
            ):
                batch[segment] = ScheduledSequence(sequence, segment, tokens, needs_sampling=False)
        token_budget = max(8, MAX_PREFILL_TOKENS >> oom_backoff_level)
        if not oom_backoff_level and all(each.is_prefill for each in batch.values()):
            token_budget = self._max_prefill_tokens
        return self._select_priority(list(batch.values()), token_budget)

    def schedule_lookahead(self, batch: list[ScheduledSequence]) -> bool:
        """Allocate one more token for each sequence of `batch`, which is being sampled.

        Return `False` if the next forward pass needs a new schedule: another sequence is waiting
        for it, or memory is insufficient.
        """
        is_possible = len(batch) == len(self.sequences) and all(
            self.cache.grow(each.segment, len(each.segment.tokens) + 1) for each in batch
        )
        if is_possible:
            self._forward_pass_count += 1
        return is_possible

    def _select_priority(
        self, batch: list[ScheduledSequence], token_budget: int
    ) -> list[ScheduledSequence]:
        """Keep one priority, since a background batch would delay every interactive token."""
        interactive, background = (
            _limit_prefill([s for s in batch if s.sequence.job.priority == priority], token_budget)
            for priority in ("interactive", "background")
        )
        deficit_limit = INTERACTIVE_WEIGHT * _estimate_cost(background)
        if interactive and background and self._background_deficit < deficit_limit:
            self._background_deficit += _estimate_cost(interactive)
            return interactive
        self._background_deficit = 0
        return background or interactive

    def _allocate_segment(self, sequence: SequenceState) -> Segment | None:
        """Return the segment that `sequence` fills next, or `None` if memory is insufficient."""
        tokens, prefix_length = sequence.tokens, sequence.prefix_length
        if sequence.segment is None:
            if prefix_length and self._keeps_cache:
                prefix = sequence.prefix or self.cache.pin_prefix(tokens[:prefix_length])
                sequence.prefix = prefix
                if not prefix or len(prefix.tokens) < prefix_length or prefix_length == len(tokens):
                    return prefix
                if not self._shares_prefixes or prefix_length <= MAX_COPIED_PREFIX_LENGTH:
                    sequence.segment = self.cache.pin_conversation(None, tokens)
                    self._release_prefix(sequence)
            if sequence.segment is None:
                start = prefix_length if sequence.prefix else 0
                sequence.segment = self.cache.pin_conversation(sequence.prefix, tokens[start:])
        segment = sequence.segment
        return (
            segment if segment and self.cache.grow(segment, len(tokens) - segment.start) else None
        )

    def _preempt(self, candidates: list[SequenceState]) -> bool:
        """Unpin the last of `candidates` that has KV cache, or return `False` if none has.

        It keeps its tokens, and recomputes whatever is evicted.
        """
        for sequence in reversed(candidates):
            if sequence.prefix or sequence.segment:
                self._release(sequence)
                return True
        return False

    def _release(self, sequence: SequenceState) -> None:
        if sequence.segment:
            self.cache.release(sequence.segment, keep=self._keeps_cache and sequence.keeps_cache)
            sequence.segment = None
        self._release_prefix(sequence)

    def _release_prefix(self, sequence: SequenceState) -> None:
        if sequence.prefix:
            self.cache.release(sequence.prefix)
            sequence.prefix = None


def _estimate_cost(batch: list[ScheduledSequence]) -> int:
    return _FORWARD_PASS_OVERHEAD + sum(len(scheduled.tokens) for scheduled in batch)


def _limit_prefill(batch: list[ScheduledSequence], token_budget: int) -> list[ScheduledSequence]:
    """Divide `token_budget` among the prefills. Sequences that decode always stay in the batch.

    The oldest prefill gets a quarter, so that it cannot starve, and short ones get the rest first.
    """
    prefills = [each for each in batch if each.is_prefill]
    shares = {each.segment: min(len(each.tokens), token_budget // 4) for each in prefills[:1]}
    for scheduled in sorted(prefills, key=lambda each: len(each.tokens)):
        available = shares.get(scheduled.segment, 0) + token_budget - sum(shares.values())
        shares[scheduled.segment] = min(len(scheduled.tokens), available)
    for scheduled in batch:
        share = shares.get(scheduled.segment, token_budget)
        if share < len(scheduled.tokens):
            scheduled.tokens, scheduled.needs_sampling = scheduled.tokens[:share], False
    return [scheduled for scheduled in batch if scheduled.tokens]
