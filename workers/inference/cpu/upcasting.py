"""Upcasting weights to float32, the only one of their dtypes that MLX multiplies with BLAS."""

import logging
from pathlib import Path

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.utils import dequantize_model, get_total_parameters

from needle.workers.inference import device

logger = logging.getLogger("needle.inference")

_MAX_MEMORY_FRACTION = 0.6
_MAX_AVAILABLE_FRACTION = 0.85


def should_upcast(parameter_count: int) -> bool:
    """Return whether the device is a CPU with enough memory for the parameters in float32."""
    byte_budget = min(
        _MAX_MEMORY_FRACTION * device.get_memory_bytes(),
        _MAX_AVAILABLE_FRACTION * device.get_available_bytes(),
    )
    return device.is_cpu() and mx.float32.size * parameter_count <= byte_budget


def upcast_on_cpu(model: Module, model_directory: Path) -> Module:
    """Return `model` in float32 on a CPU. On a GPU, or if it would not fit, return it unchanged."""
    if not device.is_cpu():
        return model
    if should_upcast(get_total_parameters(model)):
        model = dequantize_model(model)
        model.set_dtype(mx.float32)
    else:
        logger.warning(
            "%s does not fit in memory as float32, and will be far slower", model_directory
        )
    return model
