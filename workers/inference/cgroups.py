"""The memory limits of this process's Linux control groups, such as a container's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")


class MemoryLimit(NamedTuple):
    total_bytes: int
    available_bytes: int


class _Hierarchy(NamedTuple):
    """The names that one version of control groups uses."""

    subdirectory: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, str]


# By the controller's name in `MEMBERSHIP_FILE`, which is empty in version 2.
_HIERARCHIES = {
    "": _Hierarchy("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Hierarchy(
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def list_memory_limits() -> Iterator[MemoryLimit]:
    """Yield the limit of each group that contains this process, directly or not."""
    try:
        lines = MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controller, group_name = line.split(":", 2)
        if hierarchy := _HIERARCHIES.get(controller):
            group = Path(group_name.lstrip("/"))
            for ancestor in group, *group.parents:
                # A container may mount only its own group, and "max" means that there is no limit.
                with suppress(OSError, ValueError):
                    yield _read_limit(
                        MOUNT_DIRECTORY / hierarchy.subdirectory / ancestor, hierarchy
                    )


def _read_limit(directory: Path, hierarchy: _Hierarchy) -> MemoryLimit:
    total_bytes = int((directory / hierarchy.limit_file).read_text())
    used_bytes = int((directory / hierarchy.usage_file).read_text())
    with suppress(OSError):  # The kernel reclaims the page cache before it kills a process.
        statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        used_bytes -= sum(int(statistics.get(key, 0)) for key in hierarchy.page_cache_keys)
    return MemoryLimit(total_bytes, max(0, total_bytes - used_bytes))
