"""The KV cache's allocation and eviction. It counts in tokens, and never calls the model.

An agent's prefix is one segment, which all of its conversations attend to. Each conversation
continues in a segment of its own, which grows in place.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from needle.workers.inference.tokens import count_common_prefix, round_up

BLOCK_SIZE = 64  # The capacity of a conversation's segment is a multiple of this.
MAX_SEGMENTS = 1024


class KV(Protocol):
    """The keys and values of consecutive tokens, for every layer."""

    def reserve(self, capacity: int) -> None:
        """Allow the storage to grow to `capacity` tokens."""

    def copy(self, source: KV, length: int) -> None:
        """Copy the first `length` tokens from `source`."""

    def mark_idle(self) -> None:
        """Note that the segment stays cached, but that no sequence has pinned it."""

    def free(self) -> None:
        """Release the storage of a segment that was evicted."""


@dataclass(eq=False, slots=True)
class Segment:
    """The KV of `tokens`, which follow those of `parent`.

    Attributes:
        prefix_token_ids: For a shared prefix, the value of `tokens` once its prefill is complete.
        ref_count: The number of pins and child segments. It is evicted only when this is zero.
        is_persisted: Whether the disk cache has stored it, or has declined or failed to.
    """

    kv: KV
    parent: Segment | None
    prefix_token_ids: list[int] | None = None
    tokens: list[int] = field(default_factory=list)
    capacity: int = 0
    ref_count: int = 1
    is_persisted: bool = False

    @property
    def start(self) -> int:
        return len(self.parent.tokens) if self.parent else 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class SegmentCache:
    """Allocates segments within `capacity`, and evicts unpinned ones in LRU order.

    Args:
        is_trimmable: Whether a new segment can copy only the start of another one.
        overhead: The size of a segment's state that does not depend on its length.

    Attributes:
        soft_limit: Unpinned segments are evicted when an allocation exceeds this.
        used: The total size of all segments. `peak` is its maximum so far.
        restore: Called with each new prefix segment, which it may fill.
    """

    def __init__(
        self, capacity: int, create_kv: Callable[[], KV], *, is_trimmable: bool, overhead: int
    ) -> None:
        self.capacity = capacity
        self.soft_limit = capacity
        self.used = self.peak = 0
        self.segments: dict[Segment, None] = {}  # Least recently used first.
        self.restore: Callable[[Segment], None] | None = None
        self._create_kv = create_kv
        self._is_trimmable = is_trimmable
        self._overhead = overhead

    def pin_prefix(self, tokens: list[int]) -> Segment | None:
        """Return the pinned segment of a shared prefix, whose prefill may be incomplete.

        Return `None` if there is too little free capacity.
        """
        for segment in self.segments:
            if segment.prefix_token_ids == tokens:
                segment.ref_count += 1
                return segment
        new_segment = self._create_segment(None, tokens, len(tokens), prefix_token_ids=tokens)
        if new_segment and self.restore and new_segment.tokens != tokens:
            self.restore(new_segment)
        return new_segment

    def pin_conversation(self, parent: Segment | None, tokens: list[int]) -> Segment | None:
        """Return a pinned child of `parent` that starts with a cached prefix of `tokens[:-1]`.

        Return `None` if there is too little free capacity.
        """
        for segment in self.segments:
            if (
                segment.parent is parent
                and not segment.ref_count
                and segment.prefix_token_ids is None
            ):
                # The segment of an earlier turn of this conversation is extended, not copied.
                length = len(segment.tokens)
                if length < len(tokens) and segment.tokens == tokens[:length]:
                    segment.ref_count += 1
                    return segment
        return self._create_segment(parent, tokens[:-1], round_up(len(tokens), BLOCK_SIZE))

    def grow(self, segment: Segment, length: int) -> bool:
        """Ensure capacity for `length` tokens, or return `False` if that is not possible."""
        if length <= segment.capacity:
            return True
        # Geometric growth, while memory is free, reduces the number of copies.
        capacity = round_up(max(length, segment.capacity * 5 // 4), BLOCK_SIZE)
        if self.used + capacity - segment.capacity > self.capacity:
            capacity = round_up(length, BLOCK_SIZE)
        if not self._evict_to_fit(capacity - segment.capacity):
            return False
        self._resize_segment(segment, capacity)
        return True

    def release(self, segment: Segment, *, keep: bool = True) -> None:
        """Remove one pin. After the last, the segment stays cached only with `keep`."""
        segment.ref_count -= 1
        for recently_used in filter(None, (segment, segment.parent)):
            self.segments[recently_used] = self.segments.pop(recently_used)
        if segment.ref_count:
            return
        if keep and segment.tokens:
            segment.kv.mark_idle()
        else:
            self._evict_segment(segment)

    def _create_segment(
        self,
        parent: Segment | None,
        tokens: list[int],
        capacity: int,
        prefix_token_ids: list[int] | None = None,
    ) -> Segment | None:
        """Allocate a segment, and copy into it the longest prefix of `tokens` from a sibling."""
        if not self._evict_to_fit(capacity + self._overhead):
            return None
        self.used += self._overhead
        segment = Segment(self._create_kv(), parent, prefix_token_ids)
        self._resize_segment(segment, capacity)
        if siblings := [other for other in self.segments if other.parent is parent]:
            source = max(siblings, key=lambda other: self._count_reusable_tokens(other, tokens))
            if length := self._count_reusable_tokens(source, tokens):
                segment.kv.copy(source.kv, length)
                segment.tokens = tokens[:length]
        if parent:
            parent.ref_count += 1
        self.segments[segment] = None
        return segment

    def _count_reusable_tokens(self, segment: Segment, tokens: list[int]) -> int:
        length = count_common_prefix(segment.tokens, tokens)
        return length if self._is_trimmable or length == len(segment.tokens) else 0

    def _resize_segment(self, segment: Segment, capacity: int) -> None:
        segment.kv.reserve(capacity)
        self.used += capacity - segment.capacity
        self.peak = max(self.peak, self.used)
        segment.capacity = capacity

    def _compute_pinned_size(self) -> int:
        """Return the size that would remain after evicting everything that can be evicted."""
        unpinned_child_counts = Counter(
            segment.parent for segment in self.segments if not segment.ref_count
        )
        return sum(
            segment.capacity + self._overhead
            for segment in self.segments
            if segment.ref_count > unpinned_child_counts[segment]
        )

    def _evict_to_fit(self, size: int) -> bool:
        """Make `size` available, or evict nothing and return `False` if that is not possible."""
        if self.used + size > self.capacity and self._compute_pinned_size() + size > self.capacity:
            return False
        while self.used + size > self.soft_limit or len(self.segments) > MAX_SEGMENTS:
            unpinned = next((segment for segment in self.segments if not segment.ref_count), None)
            if unpinned is None:
                break
            self._evict_segment(unpinned)
        return True

    def _evict_segment(self, segment: Segment) -> None:
        del self.segments[segment]
        segment.kv.free()
        self.used -= segment.capacity + self._overhead
        if segment.parent:
            segment.parent.ref_count -= 1
