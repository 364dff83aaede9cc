"""Loading a language model's weights, and applying an adapter to them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_unflatten
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model

from needle.errors import ModelLoadError, describe_error
from needle.messages import Progress
from needle.workers.inference import device
from needle.workers.inference.arrays import count_bytes, list_arrays
from needle.workers.inference.cpu.blas import install_openblas
from needle.workers.inference.cpu.upcasting import upcast_on_cpu

_MAX_CAUSE_LENGTH = 300  # Characters of mlx-lm's error, which may list every parameter.
_MIN_WORKING_BYTES = 1 << 29  # For the smallest KV cache, and a forward pass.


def configure_mlx() -> None:
    """Apply MLX's process-wide settings. Call this before loading any model."""
    install_openblas()
    device.limit_buffer_cache()
    if mx.cuda.is_available():
        # Otherwise MLX raises once attention has had more distinct shapes than its cache holds.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


def load_weights(
    model_directory: Path,
    adapter_directory: str | None,
    *,
    allow_upcast: bool,
    report: Callable[[Progress], None],
) -> tuple[Module, dict[str, Any]]:
    """Return the model and its config. `report` may raise to cancel the load."""
    configure_mlx()
    model, config = load_model(model_directory, lazy=True)
    if allow_upcast:
        model = upcast_on_cpu(model, model_directory)
    if adapter_directory:
        _apply_adapter(model, adapter_directory)
    weights = list_arrays(model.parameters())
    loaded_bytes, total_bytes = 0, count_bytes(weights)
    _require_memory(model_directory, total_bytes)
    for weight in weights:  # One at a time, so that the load reports progress and is cancellable.
        mx.eval(weight)
        loaded_bytes += weight.nbytes
        report(Progress("load", loaded_bytes, total_bytes))
    device.clear_buffer_cache()
    return model, config


def _require_memory(model_directory: Path, weight_bytes: int) -> None:
    """Raise before the weights are read, since running out of memory may kill the process."""
    available_bytes = device.get_available_bytes()
    if weight_bytes + _MIN_WORKING_BYTES > available_bytes:
        raise ModelLoadError(
            f"The model in {model_directory} does not fit in memory. It needs "
            f"{weight_bytes / 2**30:.2f} GiB for its weights and {_MIN_WORKING_BYTES / 2**30:.2f} "
            f"GiB to run, but {available_bytes / 2**30:.2f} GiB is available. Free some memory, "
            "raise the container's limit, or name a smaller or quantized model."
        )


def _apply_adapter(model: Module, adapter_directory: str) -> None:
    """Add an adapter's layers to `model`, and fuse them into the weights if those are float32.

    A fused adapter costs no time, but rounding to low precision would lose much of its effect.
    """
    is_float32 = all(weight.dtype == mx.float32 for weight in list_arrays(model.parameters()))
    try:
        load_adapters(model, adapter_directory).eval()
    except Exception as error:
        cause = " ".join(describe_error(error).split())[:_MAX_CAUSE_LENGTH]
        raise ModelLoadError(
            f"Cannot apply the adapter {adapter_directory} ({cause}). "
            "Check that its files are complete, and that it was trained on this model."
        ) from None
    if is_float32:
        model.set_dtype(mx.float32)
        fused_modules = [
            (name, module.fuse())
            for name, module in model.named_modules()
            if hasattr(module, "fuse")
        ]
        model.update_modules(tree_unflatten(fused_modules) if fused_modules else {})
