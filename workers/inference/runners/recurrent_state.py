"""The state of recurrent layers. It stays batched from one forward pass to the next.

A forward pass creates new arrays and never modifies old ones, so a snapshot is only a reference.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from needle.workers.inference.arrays import select_rows


@dataclass(eq=False, slots=True)
class StateBatch:
    """The state arrays of every recurrent layer in order. Axis 0 has a row for each sequence."""

    arrays: list[mx.array]


class StateRow(NamedTuple):
    batch: StateBatch
    row: int


def gather_states(states: Sequence[StateRow]) -> StateBatch:
    """Return `states` as one batch. Nothing is copied if they already form one."""
    indices_by_batch: defaultdict[StateBatch, list[int]] = defaultdict(list)
    for index, state in enumerate(states):
        indices_by_batch[state.batch].append(index)
    parts = [
        [select_rows(array, [states[index].row for index in indices]) for array in batch.arrays]
        for batch, indices in indices_by_batch.items()
    ]
    order = np.argsort(np.concatenate(list(indices_by_batch.values()))).tolist()
    return StateBatch(
        [select_rows(mx.concatenate(list(arrays)), order) for arrays in zip(*parts, strict=True)]
    )
