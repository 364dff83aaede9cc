"""The packed runner's storage for one segment."""

from collections.abc import Sequence
from itertools import islice

import mlx.core as mx

from needle.workers.inference.runners.kv_pool import Allocation, PoolLayout
from needle.workers.inference.runners.recurrent_state import StateBatch, StateRow, gather_states
from needle.workers.inference.scheduling.cache import KV, Segment


class PackedKV:
    """An allocation for each kind of attention layer, and the state of the recurrent layers.

    Attributes:
        state: The state after the latest forward pass, or `None` before the first.
        committed_state: The state after the segment's tokens, to which `state` can roll back.
    """

    def __init__(self, layouts: Sequence[PoolLayout], initial_state: StateRow) -> None:
        self.allocations = [Allocation(layout) for layout in layouts]
        self.initial_state = initial_state
        self.state: StateRow | None = None
        self.committed_state: StateRow | None = None

    def reserve(self, capacity: int) -> None:
        for allocation in self.allocations:
            allocation.reserve(capacity)

    def copy(self, source: KV, length: int) -> None:
        assert isinstance(source, PackedKV)
        for allocation, original in zip(self.allocations, source.allocations, strict=True):
            allocation.write(original.read(length), original.start)
        self.state = self.committed_state = source.committed_state
        # An unevaluated graph would reference the source, and turn its next write into a copy.
        mx.eval([allocation.pool.arrays for allocation in self.allocations])

    def mark_idle(self) -> None:
        for allocation in self.allocations:
            allocation.is_idle = True

    def free(self) -> None:
        for allocation in self.allocations:
            allocation.free()
        self.allocations, self.state, self.committed_state = [], None, None

    def export_arrays(self) -> list[mx.array]:
        """Return the contents: keys and values by layout and layer, then the recurrent state."""
        arrays = [array for allocation in self.allocations for array in allocation.read()]
        return arrays + gather_states([self.committed_state or self.initial_state]).arrays

    def create_blank_arrays(self, length: int) -> list[mx.array]:
        """Return zeros like the result of `export_arrays` for a segment of `length` tokens."""
        arrays = []
        for allocation in self.allocations:
            window, templates = allocation.pool.layout
            stored_count = min(length, window - 1) if window else length
            arrays += [
                mx.zeros((1, each.shape[1], stored_count, each.shape[3]), each.dtype)
                for each in templates
            ]
        return arrays + self.initial_state.batch.arrays

    def import_arrays(self, arrays: Sequence[mx.array], length: int) -> None:
        """Set the contents of a segment that has no parent, and `length` tokens."""
        remaining_arrays = iter(arrays)
        for allocation in self.allocations:
            contents = list(islice(remaining_arrays, len(allocation.pool.arrays)))
            allocation.write(contents, length - contents[0].shape[2])
        if state_arrays := list(remaining_arrays):
            self.state = self.committed_state = StateRow(StateBatch(state_arrays), 0)


def get_packed_kv(segment: Segment) -> PackedKV:
    assert isinstance(segment.kv, PackedKV)
    return segment.kv
