"""The connection between mlx-lm's attention layers and `PackedAttention`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Self

import mlx.core as mx

from needle.workers.inference.runners.attention import MIN_PREFILL_TOKENS, PackedAttention


@dataclass(slots=True)
class LayerCache:
    """Takes the place of one attention layer's mlx-lm cache during one forward pass.

    Attributes:
        offset: What the layer passes to RoPE. An integer is the first position of the only
            sequence. An array has every token's position, each being a row of the model's batch.
        checkpoint: Raises to interrupt the forward pass.
    """

    attention: PackedAttention
    layer_index: int
    offset: int | mx.array
    checkpoint: Callable[[], None]

    def make_mask(self, *args: object, **kwargs: object) -> None:
        """Return no mask to mlx-lm, because `attention` has its own."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Self, Self]:
        """Store the arrays, and stand in for them. Gemma 4 passes them on to later layers."""
        self.attention.store(self.layer_index, self._transpose(keys), self._transpose(values))
        return self, self

    def attend(self, queries: mx.array, scale: float, sinks: mx.array | None) -> mx.array:
        queries = self._transpose(queries)
        if queries.shape[2] >= MIN_PREFILL_TOKENS:
            # MLX bounds its queue, so this paces a long pass without leaving the device idle.
            mx.async_eval(queries)
            self.checkpoint()
        return self._transpose(self.attention.attend(self.layer_index, queries, scale, sinks))

    def _transpose(self, array: mx.array) -> mx.array:
        """Move the tokens from the model's batch axis to the sequence axis, or back."""
        return array if isinstance(self.offset, int) else array.swapaxes(0, 2)


def install_packed_attention(model_module: Any) -> None:
    """Make an mlx-lm model's module call `LayerCache.attend` when that stands in for the keys.

    mlx-lm has no hook for attention, so the module's function is wrapped.
    """
    original = model_module.scaled_dot_product_attention

    @wraps(original)
    def dispatch_attention(
        queries: Any, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
    ) -> Any:
        if isinstance(keys, LayerCache):
            return keys.attend(queries, scale, sinks)
        return original(queries, keys, values, cache, scale, mask, sinks)

    if not hasattr(original, "__wrapped__"):
        model_module.scaled_dot_product_attention = dispatch_attention
