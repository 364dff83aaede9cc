"""A KV cache without a model, and an audit of a cache's accounting."""

from collections import Counter

from needle.workers.inference.scheduling.cache import SegmentCache


class FakeKV:
    """Stores token IDs in place of keys and values, so that a test can check what was copied."""

    def __init__(self):
        self.tokens = []
        self.capacity = 0

    def reserve(self, capacity):
        assert len(self.tokens) <= capacity
        self.capacity = capacity

    def mark_idle(self): ...

    def free(self):
        self.capacity, self.tokens = 0, []

    def copy(self, source, length):
        assert length <= min(self.capacity, len(source.tokens))
        self.tokens = source.tokens[:length]


def create_cache(capacity, *, is_trimmable=True, overhead=0):
    return SegmentCache(capacity, FakeKV, is_trimmable=is_trimmable, overhead=overhead)


def append_tokens(segment, tokens):
    """Do to `segment` what a forward pass over `tokens` does."""
    segment.kv.tokens += tokens
    segment.tokens += tokens
    assert len(segment.tokens) <= segment.kv.capacity


def audit_cache(cache, pinned_segments, *, overhead=0):
    """Check the accounting of `cache`. `pinned_segments` lists a segment once for each pin."""
    segments = list(cache.segments)
    parents = [segment.parent for segment in segments if segment.parent]
    assert cache.used == sum(segment.capacity + overhead for segment in segments)
    assert cache.used <= cache.peak <= cache.capacity
    # Equality also shows that no pinned segment, and no parent, has been evicted.
    assert Counter({s: s.ref_count for s in segments}) == Counter([*pinned_segments, *parents])
    for segment in segments:
        assert (segment.kv.tokens, segment.kv.capacity) == (segment.tokens, segment.capacity)
