"""Typed helpers for MLX arrays."""

from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from numpy.typing import NDArray


def list_arrays(tree: object) -> list[mx.array]:
    """Return the arrays in nested lists, tuples and dicts."""
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def count_bytes(tree: object) -> int:
    """Return the total size of the arrays in `tree`."""
    return sum(array.nbytes for array in list_arrays(tree))


def create_byte_array(data: bytes) -> mx.array:
    """Return a copy of `data` as a one-dimensional uint8 array."""
    return convert_to_mlx(np.frombuffer(data, np.uint8))


def convert_to_mlx(array: NDArray[Any]) -> mx.array:
    return mx.array(cast(Any, array))


def select_rows(array: mx.array, rows: list[int]) -> mx.array:
    """Return `array[rows]`, which needs no operation if that is the entire array."""
    return array if rows == list(range(len(array))) else array[mx.array(rows)]
