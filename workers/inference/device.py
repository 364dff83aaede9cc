"""The device that MLX computes on, and its memory."""

import mlx.core as mx
import psutil

from needle.workers.inference.cgroups import list_memory_limits

_MAX_BUFFER_CACHE_BYTES = 1 << 30
_METAL_MEMORY_KEY = "max_recommended_working_set_size"


def is_cpu() -> bool:
    return mx.default_device() == mx.cpu


def describe_device() -> str:
    return "CPU" if is_cpu() else f"GPU ({mx.device_info().get('device_name')})"


def get_memory_bytes() -> int:
    """Return what the device could use if no other process ran, within any container's limit."""
    info = mx.device_info()
    if gpu_bytes := info.get(_METAL_MEMORY_KEY) or info.get("total_memory"):
        return int(gpu_bytes)
    return min(
        [psutil.virtual_memory().total, *(each.total_bytes for each in list_memory_limits())]
    )


def get_available_bytes() -> int:
    """Return how much more MLX can allocate now, without the process being killed."""
    info = mx.device_info()
    if _METAL_MEMORY_KEY in info:
        # macOS compresses or swaps out other processes' memory on demand, so that does not count.
        return get_memory_bytes() - mx.get_active_memory()
    if "free_memory" in info:  # CUDA.
        return int(info["free_memory"]) + mx.get_cache_memory()
    limits = [limit.available_bytes for limit in list_memory_limits()]
    return min([psutil.virtual_memory().available, *limits]) + mx.get_cache_memory()


def limit_buffer_cache() -> None:
    """By default, MLX retains freed buffers until they fill most of memory."""
    mx.set_cache_limit(min(_MAX_BUFFER_CACHE_BYTES, get_memory_bytes() // 16))


def clear_buffer_cache() -> None:
    """Return freed buffers to the operating system."""
    mx.clear_cache()


def release_thread_resources() -> None:
    """Free the buffer cache and this thread's streams. The thread cannot use MLX afterwards."""
    mx.synchronize()  # A forward pass that was rolled back or interrupted may still be running.
    mx.clear_cache()
    mx.clear_streams()
