"""Running CPU-bound work for a large request in a thread, so that the event loop stays free."""

from collections.abc import Callable

from needle.channels import ThreadSafeSemaphore
from needle.workers import threads

_MAX_INLINE_BYTES = 4096  # Checking a schema of this size takes about 20 ms.
_MAX_MEDIUM_BYTES = 128 << 10
# One thread for each size class: every busy thread competes with the event loop for the GIL, and a
# medium request must not queue behind a large one.
_medium_semaphore = ThreadSafeSemaphore(1)
_large_semaphore = ThreadSafeSemaphore(1)


async def offload_if_large[T](function: Callable[[], T], byte_count: int) -> T:
    """Return `function()`, which runs in a thread unless its input of `byte_count` is small."""
    if byte_count < _MAX_INLINE_BYTES:
        return function()
    semaphore = _large_semaphore if byte_count > _MAX_MEDIUM_BYTES else _medium_semaphore
    await semaphore.acquire()
    return await threads.run_in_thread(function, on_end=semaphore.release)
