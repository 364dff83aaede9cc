"""The interface between the engine and a model's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx

from needle.workers.inference.arrays import select_rows
from needle.workers.inference.scheduling.cache import KV, Segment


class DeviceToken(NamedTuple):
    """The token `token_ids[row]`, which the device may not have computed yet."""

    token_ids: mx.array
    row: int


@dataclass(frozen=True, slots=True)
class ForwardInput:
    """`tokens` to append to `segment`. Logits are needed for the last `logit_count` of them.

    With a `device_token`, `tokens` is one placeholder for it. Then every input of the forward pass
    has one, from the same array.
    """

    segment: Segment
    tokens: list[int]
    logit_count: int
    device_token: DeviceToken | None = None


class Runner(Protocol):
    """Runs forward passes over segments whose KV it has created.

    Attributes:
        is_packed: Whether a segment can have a parent, and can keep any part of a draft.
        is_trimmable: Whether the KV of a segment's first tokens can be used without the rest.
        token_bytes: The size of one token's KV.
        overhead_bytes: The size of a segment's state that does not depend on its length.
    """

    is_packed: bool
    is_trimmable: bool
    token_bytes: int
    overhead_bytes: int
    vocabulary_size: int

    def create_kv(self) -> KV:
        """Return empty KV storage for a segment."""

    def forward(self, inputs: Sequence[ForwardInput]) -> mx.array | None:
        """Return the requested logits in the order of `inputs`, or `None` if there are none.

        The logits may be unevaluated. Evaluating them completes the forward pass.
        """

    def commit(self, inputs: Sequence[ForwardInput], valid_counts: Sequence[int]) -> None:
        """Append at most the first `valid_count` tokens of each input to its segment.

        `inputs` are some of those of the latest forward pass, and all of them if it had drafts.
        The KV of any later token is discarded.
        """


def create_token_array(inputs: Sequence[ForwardInput]) -> mx.array:
    """Return the tokens of all `inputs` in one dimension."""
    device_tokens = [each.device_token for each in inputs if each.device_token]
    if not device_tokens:
        return mx.array([token for each in inputs for token in each.tokens])
    return select_rows(device_tokens[0].token_ids, [each.row for each in device_tokens])
