"""The runner for any architecture that the packed runner does not support.

It uses the caches that the model creates, most of which cannot be trimmed. So they are copied
before a forward pass with a draft. If part of the draft is rejected, the copy is restored, and the
next forward pass recomputes the accepted tokens.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from needle.workers.inference.arrays import count_bytes, list_arrays
from needle.workers.inference.runners.base import ForwardInput
from needle.workers.inference.scheduling.cache import KV


class GenericKV:
    """mlx-lm's cache for each layer, and their `snapshot` from before an uncommitted draft."""

    def __init__(self, model: Module) -> None:
        self.caches: list[Any] = make_prompt_cache(model)
        self.snapshot: list[Any] = []

    def reserve(self, capacity: int) -> None:
        """Do nothing, because mlx-lm's caches grow on demand."""

    def mark_idle(self) -> None:
        """Do nothing, because no other segment shares this storage."""

    def free(self) -> None:
        self.caches = []

    def copy(self, source: KV, length: int) -> None:
        assert isinstance(source, GenericKV)
        self.caches = copy.deepcopy(source.caches)

    def list_arrays(self) -> list[mx.array]:
        return list_arrays([cache.state for cache in self.caches])


class GenericRunner:
    is_packed = is_trimmable = False

    def __init__(self, model: Module) -> None:
        self._model = model
        caches = make_prompt_cache(model)
        self.vocabulary_size: int = model(mx.array([[0]]), cache=caches).shape[-1]
        self._can_merge = all(hasattr(cache, "merge") for cache in caches)
        self.token_bytes = self.overhead_bytes = 0
        for cache in (inner for outer in caches for inner in getattr(outer, "caches", [outer])):
            state_bytes = count_bytes(cache.state)
            if isinstance(cache, RotatingKVCache) and cache.keys is not None:
                self.overhead_bytes += state_bytes // cache.keys.shape[2] * cache.max_size
            elif allocation_step := getattr(cache, "step", None):
                self.token_bytes += state_bytes // allocation_step
            else:
                self.overhead_bytes += state_bytes
        self.token_bytes = max(1, self.token_bytes)

    def create_kv(self) -> KV:
        return GenericKV(self._model)

    def forward(self, inputs: Sequence[ForwardInput]) -> mx.array | None:
        """Batch the inputs that have equal lengths, cached tokens and no draft."""
        groups: defaultdict[object, list[ForwardInput]] = defaultdict(list)
        for each in inputs:
            is_mergeable = self._can_merge and each.logit_count == 1 and each.segment.tokens
            groups[len(each.tokens) if is_mergeable else each.segment].append(each)
        segment_logits = {}
        for group in groups.values():
            logits = self._forward_merged(group) if len(group) > 1 else self._forward_one(group[0])
            for index, each in enumerate(group):
                if each.logit_count:
                    segment_logits[each.segment] = logits[index, -each.logit_count :]
            mx.eval([_get_kv(each).list_arrays() for each in group], list(segment_logits.values()))
        if not segment_logits:
            return None
        return mx.concatenate([segment_logits[each.segment] for each in inputs if each.logit_count])

    def commit(self, inputs: Sequence[ForwardInput], valid_counts: Sequence[int]) -> None:
        """Keep all of an input's tokens if all are valid, and otherwise none."""
        for forward_input, valid_count in zip(inputs, valid_counts, strict=True):
            kv = _get_kv(forward_input)
            snapshot, kv.snapshot = kv.snapshot, []
            if valid_count == len(forward_input.tokens):
                forward_input.segment.tokens += forward_input.tokens
                continue
            for index, saved_cache in enumerate(snapshot):
                if saved_cache is None:
                    kv.caches[index].trim(len(forward_input.tokens))
                else:
                    kv.caches[index] = saved_cache

    def _forward_one(self, forward_input: ForwardInput) -> Any:
        kv = _get_kv(forward_input)
        if forward_input.logit_count > 1:
            # A `KVCache` can be trimmed, and a second reference would turn its write into a copy.
            kv.snapshot = [
                None if type(cache) is KVCache else copy.deepcopy(cache) for cache in kv.caches
            ]
        return self._model(mx.array([forward_input.tokens]), cache=kv.caches)

    def _forward_merged(self, inputs: list[ForwardInput]) -> Any:
        caches_by_layer = zip(*(_get_kv(each).caches for each in inputs), strict=True)
        merged_caches = [caches[0].merge(list(caches)) for caches in caches_by_layer]
        logits = self._model(mx.array([each.tokens for each in inputs]), cache=merged_caches)
        for index, each in enumerate(inputs):
            _get_kv(each).caches = [cache.extract(index) for cache in merged_caches]
        return logits


def _get_kv(forward_input: ForwardInput) -> GenericKV:
    assert isinstance(forward_input.segment.kv, GenericKV)
    return forward_input.segment.kv
