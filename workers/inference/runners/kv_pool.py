"""Buffers that hold the keys and values of several segments, with one slot for each token.

The order of slots is arbitrary, because attention selects them with a mask. So a sequence joins a
batch, grows and drops tokens without moving any other sequence's entries.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from needle.workers.inference.arrays import convert_to_mlx
from needle.workers.inference.scheduling.cache import BLOCK_SIZE
from needle.workers.inference.tokens import round_up

type Slots = NDArray[np.int32]

# A pool that fused attention reads has a capacity that is a multiple of this, and is read in such
# multiples, because CUDA compiles a kernel for each shape.
SLOT_ALIGNMENT = 256
MAX_UNUSED_POOLS = 6  # How many pools outside the current forward pass may keep spare slots.
NO_SLOTS: Slots = np.zeros(0, np.int32)


class PoolLayout(NamedTuple):
    """The layers that have the same attention window, and so store the same tokens.

    Attributes:
        window: How many tokens a query attends to, including its own. `None` means all.
        templates: Each layer's keys, then its values, of shape (1, head, 0, dimension).
    """

    window: int | None
    templates: list[mx.array]

    @property
    def token_bytes(self) -> int:
        return sum(each.shape[1] * each.shape[3] * each.itemsize for each in self.templates)


class Allocation:
    """The slots of one segment's tokens, in order. The first token is at position `start`.

    Attributes:
        reserved_count: The number of slots that the cache's budget has been charged for.
        is_idle: Whether its segment is unpinned.
    """

    def __init__(self, layout: PoolLayout) -> None:
        self.slots = NO_SLOTS
        self.start = self.reserved_count = 0
        self.is_idle = False
        self.pool = KVPool(layout)
        self.pool.members[self] = None

    @property
    def end(self) -> int:
        return self.start + len(self.slots)

    def reserve(self, capacity: int) -> None:
        window = self.pool.layout.window
        self.reserved_count = min(capacity, window + BLOCK_SIZE) if window else capacity

    def read(self, length: int | None = None) -> list[mx.array]:
        """Return the first `length` tokens of each of the pool's arrays."""
        index = to_index(self.slots[:length])
        return [select_slots(array, index) for array in self.pool.arrays]

    def write(self, arrays: Sequence[mx.array], start: int) -> None:
        """Replace the contents with `arrays`, which are like those from `read`."""
        self.slots, self.start = NO_SLOTS, start
        self.pool.ensure_free_slots(arrays[0].shape[2])
        self.slots = self.pool.find_free_slots(arrays[0].shape[2])
        if len(self.slots) == self.pool.capacity:  # An assignment would only create views.
            self.pool.arrays = [mx.contiguous(array) for array in arrays]
            return
        index = to_index(self.slots)
        for destination, source in zip(self.pool.arrays, arrays, strict=True):
            destination[:, :, index] = source

    def move_to(self, pool: KVPool) -> None:
        contents, previous_pool = self.read() if len(self.slots) else None, self.pool
        del previous_pool.members[self]
        self.pool = pool
        pool.members[self] = None
        if contents:
            self.write(contents, self.start)

    def truncate(self, end: int) -> None:
        """Free the tokens from position `end`, and those that no later query's window has."""
        self.slots = self.slots[: max(0, end - self.start)]
        if (window := self.pool.layout.window) and len(self.slots) >= window:
            expired_count = len(self.slots) - window + 1
            self.start += expired_count
            self.slots = self.slots[expired_count:]
            self.pool.shrink()

    def free(self) -> None:
        del self.pool.members[self]
        self.pool.shrink()


class KVPool:
    """Each of `arrays` has the shape (1, head, slot, dimension). Unused slots hold finite values.

    A pool grows to the total that its members have reserved, and shrinks when it exceeds that by
    more than a quarter.
    """

    def __init__(self, layout: PoolLayout) -> None:
        self.layout = layout
        self.arrays = list(layout.templates)
        self.alignment = 1
        # Weak, so that discarding a cache frees its pools without a garbage collection.
        self.members: weakref.WeakKeyDictionary[Allocation, None] = weakref.WeakKeyDictionary()

    @property
    def capacity(self) -> int:
        return self.arrays[0].shape[2]

    def admit(self, allocations: Sequence[Allocation], new_token_count: int) -> None:
        """Prepare for fused attention: move `allocations` in, and move idle members out."""
        self.alignment = SLOT_ALIGNMENT
        for allocation in allocations:
            allocation.is_idle = False
        if idle_members := [member for member in self.members if member.is_idle]:
            for member in idle_members:
                member.move_to(KVPool(self.layout))
            # An unfinished read of a buffer would turn its next write into a copy.
            mx.eval([member.pool.arrays for member in idle_members])
        newcomers = [each for each in allocations if each.pool is not self]
        if newcomers:
            self.ensure_free_slots(new_token_count, newcomers)
            for allocation in newcomers:
                previous_pool = allocation.pool
                allocation.move_to(self)
                previous_pool.shrink()
        self.ensure_free_slots(new_token_count)
        slots = self._list_used_slots()
        if len(slots) and self._is_oversized(int(slots.max()), len(slots) + new_token_count):
            self.compact()

    def ensure_free_slots(self, count: int, newcomers: Sequence[Allocation] = ()) -> None:
        """Grow if necessary, so that `count` slots are free once `newcomers` have moved in."""
        allocations = [*self.members, *newcomers]
        required_count = count + sum(len(each.slots) for each in allocations)
        if required_count > self.capacity:
            self._reallocate(max(required_count, sum(each.reserved_count for each in allocations)))

    def find_free_slots(self, count: int) -> Slots:
        """Return the lowest free slots, which are consecutive for a sequence that runs alone."""
        is_free = np.ones(self.capacity, np.bool_)
        is_free[self._list_used_slots()] = False
        return np.flatnonzero(is_free)[:count].astype(np.int32)

    def compact(self) -> None:
        """Make each member's slots consecutive, in the order in which the members joined."""
        self._reallocate(self.capacity)

    def shrink(self) -> None:
        if self.members and self._is_oversized(self.capacity, self._count_required_slots()):
            self._reallocate(self._count_required_slots())

    def release_spare_slots(self) -> None:
        """Keep only the slots that the members have reserved, until the pool is next used."""
        self.alignment = 1
        if self.members and self.capacity > self._count_required_slots():
            self._reallocate(self._count_required_slots())

    def _count_required_slots(self) -> int:
        return sum(max(each.reserved_count, len(each.slots)) for each in self.members)

    def _is_oversized(self, slot_count: int, required_count: int) -> bool:
        return slot_count > required_count * 5 // 4 + self.alignment

    def _list_used_slots(self) -> Slots:
        return np.concatenate([NO_SLOTS, *(member.slots for member in self.members)])

    def _reallocate(self, capacity: int) -> None:
        slots = self._list_used_slots()
        index, padding = to_index(slots), round_up(capacity, self.alignment) - len(slots)
        # A concatenation always copies, whereas a slice would keep the old buffer alive.
        self.arrays = [
            mx.concatenate(
                [
                    select_slots(array, index),
                    mx.zeros((1, array.shape[1], padding, array.shape[3]), array.dtype),
                ],
                axis=2,
            )
            for array in self.arrays
        ]
        mx.async_eval(self.arrays)
        end = 0
        for member in self.members:
            start, end = end, end + len(member.slots)
            member.slots = np.arange(start, end, dtype=np.int32)


class RecentPools:
    """Limits how many pools have spare slots, which the cache's budget does not count."""

    def __init__(self) -> None:
        self._pools: weakref.WeakKeyDictionary[KVPool, None] = weakref.WeakKeyDictionary()

    def record_use(self, pools: Sequence[KVPool]) -> None:
        """Note the pools of a forward pass, and trim those that were used least recently."""
        for pool in pools:
            self._pools.pop(pool, None)
            self._pools[pool] = None
        for pool in list(self._pools)[: -len(pools) - MAX_UNUSED_POOLS]:
            del self._pools[pool]
            pool.release_spare_slots()


def is_consecutive(slots: Slots) -> bool:
    return bool((slots[1:] - slots[:-1] == 1).all())


def to_index(slots: Slots) -> slice | mx.array:
    """Return an index for the slot axis. It is a slice if possible, which reads without a copy."""
    if not len(slots):
        return slice(0, 0)
    if is_consecutive(slots):
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return convert_to_mlx(slots)


def select_slots(array: mx.array, index: slice | mx.array) -> mx.array:
    return array[:, :, index] if isinstance(index, slice) else mx.take(array, index, axis=2)
