"""Recurrent layers in a packed forward pass: Qwen3.5's gated delta rule and LFM2's convolution.

These need each sequence's tokens in order, so sequences of similar length form a padded batch for
mlx-lm's own layer.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.models.cache import ArraysCache

from needle.workers.inference.arrays import select_rows
from needle.workers.inference.runners.base import ForwardInput
from needle.workers.inference.runners.packed_kv import get_packed_kv
from needle.workers.inference.runners.recurrent_state import StateBatch, StateRow, gather_states
from needle.workers.inference.scheduling.cache import Segment


class PackedRecurrentLayer(Module):
    """Wraps mlx-lm's `layer`, whose state is at `state_indices` of a `StateBatch`'s arrays."""

    def __init__(self, layer: Any, state_indices: range) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layer = layer
        self.state_indices = state_indices

    def __call__(self, x: mx.array, mask: None, cache: PackedRecurrence) -> mx.array:
        return cache.run_layer(self, x)


class _Member(NamedTuple):
    """An input, and the index of its first token in the forward pass."""

    forward_input: ForwardInput
    start: int


class _PaddedBatch:
    """Sequences that go through each recurrent layer together, padded on the right."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self.segments = [member.forward_input.segment for member in members]
        self.lengths = [len(member.forward_input.tokens) for member in members]
        self.width = max(self.lengths)
        self.token_indices = [
            member.start + min(offset, length - 1)
            for member, length in zip(members, self.lengths, strict=True)
            for offset in range(self.width)
        ]
        self.output_state = StateBatch([])
        self._input_state = gather_states([_get_state(segment) for segment in self.segments])
        self._mask = _create_padding_mask(self.lengths, self.width)
        self._has_draft = any(member.forward_input.logit_count > 1 for member in members)
        self._layer_inputs: list[tuple[PackedRecurrentLayer, mx.array]] = []
        self._assign_output_state()

    def run_layer(self, layer: PackedRecurrentLayer, hidden: mx.array) -> mx.array:
        """Return the output for this batch's rows of `hidden`, including the padding."""
        x = select_rows(hidden, self.token_indices).reshape(len(self.lengths), self.width, -1)
        if self._has_draft:
            self._layer_inputs.append((layer, x))
        return self._advance_state(layer, x).flatten(0, 1)

    def replay(self, valid_counts: Mapping[Segment, int]) -> None:
        """If part of a draft was rejected, recompute the state from the saved layer inputs."""
        counts = [
            valid_counts.get(segment, length)
            for segment, length in zip(self.segments, self.lengths, strict=True)
        ]
        if not any(0 < count < length for count, length in zip(counts, self.lengths, strict=True)):
            return
        self.lengths, self.width = counts, max(counts)
        self._mask = _create_padding_mask(counts, self.width)
        self.output_state = StateBatch([])
        for layer, x in self._layer_inputs:
            self._advance_state(layer, x[:, : self.width])
        mx.async_eval(self.output_state.arrays)
        self._assign_output_state()

    def _advance_state(self, layer: PackedRecurrentLayer, x: mx.array) -> mx.array:
        cache = ArraysCache(len(layer.state_indices))
        for index, state_index in enumerate(layer.state_indices):
            cache[index] = self._input_state.arrays[state_index]
        if self._mask is not None:
            cache.prepare(lengths=self.lengths)
        output: mx.array = layer.layer(x, self._mask, cache)
        for index in range(len(layer.state_indices)):
            # A state may be a view, which would keep all of a long input alive.
            state = mx.contiguous(cache[index]) if self.width > 1 else cache[index]
            self.output_state.arrays.append(state)
        return output

    def _assign_output_state(self) -> None:
        for row, segment in enumerate(self.segments):
            get_packed_kv(segment).state = StateRow(self.output_state, row)


class PackedRecurrence:
    """Takes the place of the recurrent layers' mlx-lm caches during one forward pass."""

    def __init__(self, inputs: Sequence[ForwardInput]) -> None:
        groups: defaultdict[int, list[_Member]] = defaultdict(list)
        token_count = 0
        for each in inputs:  # Lengths within a batch differ by less than a factor of four.
            size_class = ((len(each.tokens) - 1).bit_length() + 1) // 2
            groups[size_class].append(_Member(each, token_count))
            token_count += len(each.tokens)
        self._batches = [_PaddedBatch(members) for members in groups.values()]
        padded_indices = [index for batch in self._batches for index in batch.token_indices]
        # Padding repeats a sequence's last token, so a token's first occurrence is the real one.
        first_rows = {index: row for row, index in reversed(list(enumerate(padded_indices)))}
        self._output_rows = [first_rows[index] for index in range(token_count)]

    def run_layer(self, layer: PackedRecurrentLayer, x: mx.array) -> mx.array:
        hidden = x.flatten(0, 1)
        outputs = mx.concatenate([batch.run_layer(layer, hidden) for batch in self._batches])
        return select_rows(outputs, self._output_rows).reshape(x.shape)

    def list_output_states(self) -> list[mx.array]:
        return [array for batch in self._batches for array in batch.output_state.arrays]

    def discard_rejected_tokens(self, valid_counts: Mapping[Segment, int]) -> None:
        """Set each segment's `state` to that after its valid tokens, if it has any."""
        for batch in self._batches:
            batch.replay(valid_counts)


def _get_state(segment: Segment) -> StateRow:
    """Return the state at the end of `segment`. An empty one continues from its parent's."""
    kv = get_packed_kv(segment)
    return kv.state or (_get_state(segment.parent) if segment.parent else kv.initial_state)


def _create_padding_mask(lengths: list[int], width: int) -> mx.array | None:
    if min(lengths) == width:
        return None
    return mx.array([[offset < length for offset in range(width)] for length in lengths])
