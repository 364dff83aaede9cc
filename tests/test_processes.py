"""Tools with `executor="process"`: worker reuse, crashes, termination and serialization."""

import subprocess
import sys
import threading
from functools import partial

import anyio
import psutil
import pytest

from needle import Needle, Tool
from needle.errors import ToolDefinitionError
from needle.workers.process import pool
from tests.helpers import (
    add,
    collect_events,
    get_statuses,
    make_call,
    make_scripted_agent,
    wait_until,
)
from tests.process_tools import Point, describe_worker, hold_gil, simulate_failure


@pytest.fixture(autouse=True)
def assert_no_leaked_workers():
    initial_children = set(psutil.Process().children())
    yield
    pool.stop_idle_workers()
    assert set(psutil.Process().children()) <= initial_children


def have_exited(pid_file):
    def is_running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_running, pid_file.read_text().split()))


def is_written(pid_file):
    return pid_file.exists() and pid_file.read_text().endswith("\n")


async def test_worker_is_reused_and_does_not_write_to_stdout(capfd, tmp_path, monkeypatch):
    agent = make_scripted_agent([describe_worker], [make_call("describe_worker", point={"x": 1})])
    events = await collect_events(agent.stream("go", deps={"a": 1}))
    assert [event.message for event in events if event.type == "progress"] == ["here"]
    ((pid, _, deps, point),) = events[-1].response["results"]
    assert (pid != psutil.Process().pid, deps, point) == (True, {"a": 1}, Point(2))
    monkeypatch.chdir(tmp_path)
    assert (await agent.run("go"))["results"][0][:2] == (pid, tmp_path)
    assert (capfd.readouterr().out, agent.statistics().executors.idle_processes) == ("", 1)
    failed_response = await agent.run("go", deps=threading.Lock())
    assert "could not be sent" in failed_response["results"][0]["error"]


async def test_worker_crash_is_an_error_result_and_the_next_call_succeeds():
    modes = ["segfault", "exit", "fork and exit", "unpicklable", "raise", "read"]
    turns = [[make_call("simulate_failure", mode=mode)] for mode in modes]
    response = await make_scripted_agent([simulate_failure], *turns).run("go")
    assert get_statuses(response) == [*["unknown"] * 4, "error", "ok"]
    causes = ["Segmentation", "status 3", "status 3", "sent back", "SystemExit: no"]
    assert all(
        cause in result["error"] for cause, result in zip(causes, response["results"], strict=False)
    )


async def test_timeout_kills_the_worker_and_its_children(tmp_path):
    pid_file, tool = tmp_path / "pids", Tool(fn=hold_gil, executor="process", timeout=1)
    turn = [make_call("hold_gil", pid_file=str(pid_file), detach=True)]
    response = await make_scripted_agent([tool], turn).run("go")
    assert get_statuses(response) == ["timeout"]
    await wait_until(partial(have_exited, pid_file))


async def test_cancellation_kills_the_worker_and_its_children(tmp_path):
    pid_file, tool = tmp_path / "pids", Tool(fn=hold_gil, executor="process")
    agent = make_scripted_agent([tool], [make_call("hold_gil", pid_file=str(pid_file))])
    async with agent.stream("go"):
        await wait_until(partial(is_written, pid_file))
        assert agent.statistics().executors.processes == 1
    await wait_until(partial(have_exited, pid_file))


@pytest.mark.one_loop
async def test_workers_exit_when_the_parent_is_killed(tmp_path):
    pid_file = tmp_path / "pids"
    code = f"""
import anyio
from needle import Tool
from tests.helpers import make_call, make_scripted_agent
from tests.process_tools import hold_gil
turn = [make_call("hold_gil", pid_file={str(pid_file)!r})]
anyio.run(make_scripted_agent([Tool(fn=hold_gil, executor="process")], turn).run, "go")
"""
    async with await anyio.open_process([sys.executable, "-c", code]) as parent:
        await wait_until(partial(is_written, pid_file))
        parent.kill()
    await wait_until(partial(have_exited, pid_file))


async def test_dead_worker_is_replaced_and_idle_worker_is_stopped(monkeypatch):
    agent = make_scripted_agent([describe_worker], [make_call("describe_worker", point={"x": 1})])
    worker = psutil.Process((await agent.run("go"))["results"][0][0])
    worker.kill()
    await wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1)
    monkeypatch.setattr(pool, "IDLE_TIMEOUT", 0.01)
    pid = (await agent.run("go"))["results"][0][0]
    await wait_until(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize("function", [lambda: 1, partial(add, threading.Lock())])
def test_agent_constructor_rejects_an_unpicklable_tool(function):
    tool = Tool("f", function, executor="process")
    with pytest.raises(ToolDefinitionError, match="cannot be sent to a process"):
        Needle([tool])


SCRIPT = """
import anyio, pydantic, needle, needle.testing
class Box(pydantic.BaseModel):
    n: int
@needle.tool(executor="process")
def double(box: Box):
    return Box(n=2 * box.n)
def main():
    script = [[{"name": "double", "arguments": {"box": {"n": 2}}}], "done"]
    agent = needle.Needle([double], model=needle.testing.ScriptedModel(script))
    (result,) = anyio.run(agent.run, "go")["results"]
    print(result == Box(n=4) or result)
"""


@pytest.mark.parametrize(
    ("last_line", "expected_output"),
    [
        ('if __name__ == "__main__": main()', "True"),
        ("main()", "cannot be sent to a process"),
        ('main()  # Not under "__main__".', "while a worker process imported"),
    ],
)
def test_tool_defined_in_a_script_never_reruns_the_script(tmp_path, last_line, expected_output):
    (script := tmp_path / "my script.py").write_text(SCRIPT + last_line)
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert expected_output in process.stdout + process.stderr
