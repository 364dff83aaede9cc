"""Attention by MLX's fused kernel, with a number of operations that is independent of the batch.

The sequences that follow a prefix keep their tokens in that prefix's pool. One call attends to the
pool for all of them, with a mask, so the prefix is stored once and read once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from needle.workers.inference.runners.attention import (
    MIN_PREFILL_TOKENS,
    KeySelection,
    PackedAttention,
    QueryGroup,
    QuerySpan,
    join_indices,
    list_visible_slots,
    select_masked_keys,
    select_tokens,
)
from needle.workers.inference.runners.kv_pool import Allocation, KVPool, is_consecutive, to_index
from needle.workers.inference.tokens import round_up

_TILE_ROWS = 32  # Up to this many queries share one read of the keys.
_GATHER_COST = 64  # Copying a key reads and writes it, which costs as much as two more tiles.


class _KernelCall(NamedTuple):
    """With `is_causal`, the keys are in the order of their positions and end with the queries."""

    indices: range
    keys: KeySelection
    is_causal: bool = False


class FusedAttention(PackedAttention):
    def __init__(self, groups: Sequence[QueryGroup]) -> None:
        super().__init__()
        self._calls: list[_KernelCall] = []
        for prefix, spans in groups:
            pool = _gather_in_pool(prefix, spans)
            self._allocate_slots(pool, spans)
            if short_spans := [span for span in spans if len(span.indices) < MIN_PREFILL_TOKENS]:
                self._calls += _plan_short_spans(pool, prefix, short_spans)
            # The kernel skips blocks only under a causal mask, so a prefill is worth a call of
            # its own, even if its keys have to be gathered.
            for span in spans[len(short_spans) :]:
                keys = KeySelection(pool, to_index(list_visible_slots(prefix, span)))
                self._calls.append(_KernelCall(span.indices, keys, is_causal=True))

    def attend(
        self, layer_index: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        outputs = [
            mx.fast.scaled_dot_product_attention(
                select_tokens(queries, indices),
                *keys.read(layer_index),
                scale=scale,
                mask="causal" if is_causal else keys.mask,
                window_size=(is_causal and keys.pool.layout.window) or -1,
                sinks=sinks,
            )
            for indices, keys, is_causal in self._calls
        ]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=2)


def _gather_in_pool(prefix: Allocation | None, spans: Sequence[QuerySpan]) -> KVPool:
    """Return a pool that has `prefix` and every span's allocation, and free slots for the spans."""
    allocations = [*([prefix] if prefix else []), *(span.allocation for span in spans)]
    pool = (prefix or max(allocations, key=lambda each: each.pool.capacity)).pool
    pool.admit(allocations, len(join_indices(spans)))
    is_alone = len(spans) == 1 and len(pool.members) == len(allocations)
    if is_alone and not pool.layout.window:
        slots = list_visible_slots(prefix, spans[0])
        if len(slots) and (slots[0] or not is_consecutive(slots)):
            pool.compact()  # Once, so that its later tokens need no mask.
    return pool


def _plan_short_spans(
    pool: KVPool, prefix: Allocation | None, spans: Sequence[QuerySpan]
) -> list[_KernelCall]:
    """Return one call, unless so much of it would be masked that copying the keys is cheaper."""
    indices = join_indices(spans)
    if len(indices) == 1:  # The order of the keys does not matter to a single query.
        slots = list_visible_slots(prefix, spans[0])
        start, stop = int(slots.min()), int(slots.max()) + 1
        if stop - start == len(slots):
            return [_KernelCall(indices, KeySelection(pool, slice(start, stop)))]
    tiles = _split_into_tiles(spans)
    prefix_length = len(prefix.slots) if prefix else 0
    gathered_cost = sum(
        (round_up(len(join_indices(tile)), _TILE_ROWS) + _GATHER_COST)
        * round_up(prefix_length + sum(len(span.allocation.slots) for span in tile), pool.alignment)
        for tile in tiles
    )
    pool_length = sum(len(member.slots) for member in pool.members)
    if gathered_cost < round_up(len(indices), _TILE_ROWS) * pool_length:
        return [
            _KernelCall(join_indices(tile), select_masked_keys(pool, prefix, tile, gathers=True))
            for tile in tiles
        ]
    return [_KernelCall(indices, select_masked_keys(pool, prefix, spans))]


def _split_into_tiles(spans: Sequence[QuerySpan]) -> list[list[QuerySpan]]:
    """Group adjacent spans into at most `_TILE_ROWS` queries. A longer span is alone."""
    tiles: list[list[QuerySpan]] = []
    for span in spans:
        if tiles and span.indices.stop - tiles[-1][0].indices.start <= _TILE_ROWS:
            tiles[-1].append(span)
        else:
            tiles.append([span])
    return tiles
