"""Tools for the process executor. They are in their own module so that a worker can import them."""

import ctypes
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from needle import Context, tool


@dataclass
class Point:
    x: int


@tool(executor="process")
def describe_worker(context: Context, point: Point):
    context.progress("here")
    print("noise")
    os.write(1, b"\0more noise")
    return os.getpid(), Path.cwd(), context.deps, Point(point.x + 1)


@tool(executor="process")
async def simulate_failure(mode: str):
    if mode == "segfault":
        ctypes.string_at(0)
    if mode == "fork and exit" and not os.fork():
        time.sleep(60)  # noqa: ASYNC251
    if mode.endswith("exit"):
        os._exit(3)
    if mode == "raise":
        sys.exit("no")
    return threading.Lock() if mode == "unpicklable" else sys.stdin.read()


def hold_gil(pid_file: str, detach: bool = False):
    """Start a child process, write both PIDs to `pid_file`, then hold the GIL indefinitely."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=detach)
    Path(pid_file).write_text(f"{os.getpid()} {child.pid}\n")
    re.match("(a+)+b", "a" * 99)
