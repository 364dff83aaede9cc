"""Describes the device, and whether each downloaded model fits in it. No weights are loaded."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
import mlx.core as mx
from huggingface_hub.errors import CacheNotFound

from needle.workers.inference.arrays import list_arrays
from needle.workers.inference.cpu.blas import describe_blas
from needle.workers.inference.cpu.upcasting import should_upcast
from needle.workers.inference.device import describe_device, get_memory_bytes, is_cpu

__all__ = ["describe_blas", "describe_device", "get_memory_bytes", "list_cached_models"]

_MAX_MEMORY_FRACTION = 0.8  # For the weights. The KV cache and a forward pass need the rest.
_PARAMETERS_PER_UINT32 = 8  # Quantized weights are assumed to have four bits.


@dataclass(frozen=True, slots=True)
class CachedModelInfo:
    """A model in the hub's cache, with the size of its weights on disk and in memory."""

    name: str
    stored_bytes: int
    loaded_bytes: int
    fit_description: str


def list_cached_models() -> Iterator[CachedModelInfo]:
    """Yield the latest revision of each cached model that has weights, sorted by name."""
    with suppress(CacheNotFound):
        for repo in sorted(hub.scan_cache_dir().repos, key=lambda repo: repo.repo_id):
            latest = max(repo.revisions, key=lambda revision: revision.last_modified, default=None)
            weight_files = [*latest.snapshot_path.glob("model*.safetensors")] if latest else []
            if repo.repo_type == "model" and weight_files:
                yield _inspect_model(repo.repo_id, weight_files)


def _inspect_model(name: str, weight_files: list[Path]) -> CachedModelInfo:
    stored_bytes = sum(file.stat().st_size for file in weight_files)
    try:
        weights = list_arrays([mx.load(str(file)) for file in weight_files])
    except RuntimeError, ValueError:
        return CachedModelInfo(name, stored_bytes, stored_bytes, "cannot be read")
    parameter_count = sum(
        weight.size * _PARAMETERS_PER_UINT32 if weight.dtype == mx.uint32 else weight.size
        for weight in weights
    )
    if should_upcast(parameter_count):
        return CachedModelInfo(name, stored_bytes, mx.float32.size * parameter_count, "fits")
    if stored_bytes > _MAX_MEMORY_FRACTION * get_memory_bytes():
        description = "does not fit"
    else:
        description = "fits only as stored, which is slow" if is_cpu() else "fits"
    return CachedModelInfo(name, stored_bytes, stored_bytes, description)
