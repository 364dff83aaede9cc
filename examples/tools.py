"""Tools to try the command line with: needle run "What is 7 plus 5?" --tools examples/tools.py"""

import shutil

from needle import tool


@tool
def add(a: int, b: int) -> int:
    """Return the sum of two integers."""
    return a + b


@tool(read_only=True)
def free_disk_space() -> dict[str, int]:
    """Return the free space on this computer's disk."""
    return {"free_gigabytes": shutil.disk_usage("/").free // 10**9}
