"""Attention in a packed forward pass: where new keys are stored, and which keys a query sees.

Queries, keys and values have the shape (1, head, token, dimension), with the tokens of the entire
forward pass along one axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from needle.workers.inference.arrays import convert_to_mlx
from needle.workers.inference.runners.kv_pool import (
    Allocation,
    KVPool,
    Slots,
    select_slots,
    to_index,
)
from needle.workers.inference.tokens import round_up

# An input of at least this many tokens is a prefill. It is longer than any draft.
MIN_PREFILL_TOKENS = 65
_SHARED_OWNER, _NO_OWNER = -1, -2


class QuerySpan(NamedTuple):
    """One sequence's new tokens: their indices in the forward pass, and the first's position."""

    allocation: Allocation
    indices: range
    position: int


class QueryGroup(NamedTuple):
    """Adjacent spans that follow the same prefix. Prefills are last."""

    prefix: Allocation | None
    spans: list[QuerySpan]


class KeySelection(NamedTuple):
    """Slots of `pool`, and a boolean mask of shape (query, key) unless all of them are visible."""

    pool: KVPool
    slot_index: slice | mx.array
    mask: mx.array | None = None

    def read(self, layer_index: int) -> tuple[mx.array, mx.array]:
        keys, values = self.pool.arrays[2 * layer_index : 2 * layer_index + 2]
        return select_slots(keys, self.slot_index), select_slots(values, self.slot_index)


class PackedAttention(ABC):
    """The attention of one forward pass, for the layers of one `PoolLayout`."""

    def __init__(self) -> None:
        self._writes: list[tuple[KVPool, slice | mx.array, range]] = []

    def store(self, layer_index: int, keys: mx.array, values: mx.array) -> None:
        """Write a layer's new keys and values in place, with one operation each for a pool."""
        for pool, slot_index, indices in self._writes:
            pool.arrays[2 * layer_index][:, :, slot_index] = select_tokens(keys, indices)
            pool.arrays[2 * layer_index + 1][:, :, slot_index] = select_tokens(values, indices)

    @abstractmethod
    def attend(
        self, layer_index: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        """Return the attention output for keys and values that have been stored."""

    def list_pools(self) -> list[KVPool]:
        return [pool for pool, _, _ in self._writes]

    def _allocate_slots(self, pool: KVPool, spans: Sequence[QuerySpan]) -> None:
        """Append free slots of `pool` to the allocation of each of the adjacent `spans`."""
        indices = join_indices(spans)
        slots = pool.find_free_slots(len(indices))
        for allocation, span_indices, position in spans:
            new_slots = slots[span_indices.start - indices.start :][: len(span_indices)]
            allocation.start = position - len(allocation.slots)
            allocation.slots = np.concatenate([allocation.slots, new_slots])
        self._writes.append((pool, to_index(slots), indices))


def join_indices(spans: Sequence[QuerySpan]) -> range:
    return range(spans[0].indices.start, spans[-1].indices.stop)


def select_tokens(array: mx.array, indices: range) -> mx.array:
    return array if len(indices) == array.shape[2] else array[:, :, indices.start : indices.stop]


def list_visible_slots(prefix: Allocation | None, span: QuerySpan) -> Slots:
    """Return the slots that any query of `span` attends to, in the order of their positions."""
    slots = span.allocation.slots
    if prefix:
        slots = np.concatenate([prefix.slots, slots])
    window = span.allocation.pool.layout.window
    return slots[-(window - 1 + len(span.indices)) :] if window else slots


def select_masked_keys(
    pool: KVPool, prefix: Allocation | None, spans: Sequence[QuerySpan], *, gathers: bool = False
) -> KeySelection:
    """Select the range of `pool` that has `prefix` and the tokens of `spans`, with its mask.

    With `gathers`, the selection is a copy that omits the other slots in that range.
    """
    key_owners = np.full(pool.capacity, _NO_OWNER, np.int32)
    key_positions = np.zeros(pool.capacity, np.int32)
    allocations = [(owner, span.allocation) for owner, span in enumerate(spans)]
    for owner, allocation in [(_SHARED_OWNER, prefix), *allocations]:
        if allocation and allocation.pool is pool:
            key_owners[allocation.slots] = owner
            key_positions[allocation.slots] = np.arange(allocation.start, allocation.end)
    is_unused = key_owners == _NO_OWNER
    if gathers:  # The used slots come first, and unused ones pad them to the alignment.
        used_count = pool.capacity - int(is_unused.sum())
        slots = np.argsort(is_unused, stable=True)[: round_up(used_count, pool.alignment)]
    else:
        used_slots = np.flatnonzero(~is_unused)
        start = int(used_slots[0]) // pool.alignment * pool.alignment
        stop = round_up(int(used_slots[-1]) + 1, pool.alignment)
        slots = np.arange(start, min(stop, pool.capacity))
    query_owners = mx.array([[owner] for owner, span in enumerate(spans) for _ in span.indices])
    query_positions = mx.array(
        [[span.position + offset] for span in spans for offset in range(len(span.indices))]
    )
    positions = convert_to_mlx(key_positions[slots])
    is_own = convert_to_mlx(key_owners[slots]) == query_owners
    mask = convert_to_mlx(key_owners[slots] == _SHARED_OWNER) | (
        is_own & (positions <= query_positions)
    )
    if window := pool.layout.window:
        mask &= positions > query_positions - window
    return KeySelection(pool, to_index(slots.astype(np.int32)), mask)
