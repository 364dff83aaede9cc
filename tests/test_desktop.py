"""Tests of the desktop bridge, `executor="main"` and the `_sync` methods."""

import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
import sniffio

from needle import Needle, Tool
from needle.desktop import Desktop, tk
from needle.errors import ModelError, ToolDefinitionError, UsageError
from needle.messages import Text
from needle.portal import PortalTask
from tests.helpers import FakeModel, add, get_statuses, make_call, make_scripted_agent

ROOT = Path(__file__).parents[1]
thread_name_tool = Tool("get_thread_name", lambda: threading.current_thread().name, executor="main")


async def get_async_library():
    return sniffio.current_async_library()


class FakeUI:
    """A fake GUI toolkit's event loop, which runs in the test's thread."""

    def __init__(self, backend):
        self.backend = backend
        self.jobs = queue.SimpleQueue()
        self.desktop = Desktop(self.jobs.put, backend=backend)

    def run_until(self, condition):
        while not condition():
            self.jobs.get(timeout=30)()


@pytest.fixture(params=["asyncio", "trio"])
def ui(request):
    with (fake_ui := FakeUI(request.param)).desktop:
        yield fake_ui


def test_events_approvals_and_main_tools_run_on_the_ui_thread(ui):
    events, approvals, responses = [], [], []
    agent = make_scripted_agent(
        [thread_name_tool, Tool(fn=add, approval=True)],
        [make_call("get_thread_name"), make_call("add", a=1, b=2)],
    )
    ui.desktop.submit(
        agent.session(),
        "go",
        on_event=lambda event: events.append((event.type, threading.current_thread().name)),
        on_approval=approvals.append,
        on_done=responses.append,
    )
    ui.run_until(lambda: approvals)
    approvals[0].answer(approvals[0].call["name"] == "add")
    ui.run_until(lambda: responses)
    assert responses[0]["results"] == ["MainThread", 3]
    assert ({thread for _, thread in events}, events[-1][0]) == ({"MainThread"}, "response")


def test_cancelling_returns_a_response_and_withdraws_the_approval(ui):
    approvals, responses = [], []
    agent = make_scripted_agent([Tool(fn=add, approval=True)], [make_call("add", a=1, b=2)])
    ui.desktop.submit(agent, "go", on_approval=approvals.append, on_done=responses.append).cancel()
    task = ui.desktop.submit(agent, "go", on_approval=approvals.append, on_done=responses.append)
    ui.run_until(lambda: approvals)
    task.cancel()
    ui.run_until(lambda: len(responses) == 2)
    approvals[0].answer(True)
    assert [response["stop_reason"] for response in responses] == ["cancelled"] * 2
    assert get_statuses(responses[1]) == ["not_run"]


def test_closing_during_a_run_needs_no_ui_loop_and_starts_nothing_afterwards(ui):
    tool_calls, events = [], []
    agent = make_scripted_agent(
        [Tool("note", lambda: tool_calls.append(1), executor="main")], [make_call("note")]
    )
    ui.desktop.submit(agent, "go")
    job = ui.jobs.get(timeout=30)  # The tool's job, which the UI has not run yet.
    ui.desktop.submit(
        Needle([], model=FakeModel([Text("a"), anyio.sleep_forever])), "go", on_event=events.append
    )
    ui.desktop.close()
    job()
    ui.run_until(ui.jobs.empty)
    assert (tool_calls, events, agent.statistics().runs) == ([], [], 0)
    with pytest.raises(UsageError, match="closed"):
        ui.desktop.submit(agent, "go")


def test_errors_and_results_reach_their_callbacks(ui):
    results = []
    ui.desktop.submit(
        Needle([], model=FakeModel([ModelError("no")])), "go", on_error=results.append
    )
    ui.run_until(lambda: results)
    ui.desktop.start(get_async_library, on_done=results.append)
    ui.run_until(lambda: results[1:])
    assert (type(results[0]), results[1]) == (ModelError, ui.backend)


def test_a_portal_task_runs_on_its_own_backend_whatever_the_callers(ui):
    results = []
    ui.desktop.start(
        lambda: PortalTask(get_async_library).start().wait_for_result(), on_done=results.append
    )
    ui.run_until(lambda: results)
    assert results == ["asyncio"]


def test_sync_methods_run_the_same_loop_and_serve_main_tools():
    agent = make_scripted_agent([thread_name_tool], [make_call("get_thread_name")])
    assert agent.run_sync("go")["results"] == ["MainThread"]
    assert agent.complete_sync("go")["function_calls"][0]["name"] == "get_thread_name"
    session = agent.session()
    assert session.run_sync("go", max_steps=0)["stop_reason"] == "max_steps"
    assert session.resume_sync()["text"] == "done"
    with pytest.raises(ModelError, match="no"):
        Needle([], model=FakeModel([ModelError("no")])).run_sync("go")


async def test_sync_methods_work_inside_a_running_event_loop():
    agent = make_scripted_agent([thread_name_tool], [make_call("get_thread_name")])
    assert agent.run_sync("go")["results"] == (await agent.run("go"))["results"] == ["MainThread"]
    response = await anyio.to_thread.run_sync(agent.run_sync, "go")
    assert "cannot reach" in response["results"][0]["error"]


def test_a_sync_call_that_would_deadlock_fails_immediately():
    async def block_event_loop():
        return agent.run_sync("go")

    def reenter_session():
        return session.run_sync("go")

    agent = make_scripted_agent(
        [block_event_loop, Tool(fn=reenter_session, executor="main")],
        [make_call("block_event_loop"), make_call("reenter_session")],
    )
    first, second = (session := agent.session()).run_sync("go")["results"]
    assert "would block" in first["error"]
    assert "its own run" in second["error"]
    with pytest.raises(ToolDefinitionError, match="async"):
        Tool(fn=block_event_loop, executor="main")


def test_ctrl_c_cancels_a_sync_run():
    async def send_sigint():
        os.kill(os.getpid(), signal.SIGINT)
        await anyio.sleep_forever()

    agent = make_scripted_agent([send_sigint], [make_call("send_sigint")])
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        agent.run_sync("go")
    signal.signal(signal.SIGINT, previous_handler)
    assert agent.statistics().runs == 0


QT_SCRIPT = """
import sys
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QMessageBox
from examples.qt_assistant import create_assistant
from needle.testing import ScriptedModel
from tests.helpers import make_call

def drive_window():
    window.entry.setText("go")
    window.send()
    while not (box := window.findChild(QMessageBox)):
        yield
    box.button(QMessageBox.Yes).click()
    while "left" not in window.status.text():
        yield
    window.stop.click()
    while window.stop.isEnabled():
        yield
    print(window.status.text(), window.log.toPlainText())
    window.desktop.submit(window.session, "again")
    app.quit()
    yield

app = QApplication([])
first = [make_call("read_clipboard"), make_call("write_file", path="a", text="b")]
turns = first, [make_call("count_down", seconds=99)]
window = create_assistant(sys.argv[1], model=ScriptedModel(turns))
window.show()
script = drive_window()
timer = QTimer(timeout=lambda: next(script, None))
timer.start(5)
sys.exit(app.exec())
"""


def test_the_qt_example_approves_cancels_and_quits_during_a_run(tmp_path):
    pytest.importorskip("PySide6.QtWidgets", exc_type=ImportError)
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen"}
    command = [sys.executable, "-c", QT_SCRIPT, tmp_path]
    stdout = subprocess.check_output(command, cwd=ROOT, env=environment, timeout=60, text=True)
    assert stdout.startswith("Cancelled")
    assert (tmp_path / "a").read_text() == "b"


def test_tk_runs_main_tools_and_callbacks():
    tkinter = pytest.importorskip("tkinter", exc_type=ImportError)
    root, responses = tkinter.Tcl(), []  # Tk's event loop, without a display.
    root.bind = lambda *_, **__: None

    with tk(root) as desktop:
        desktop.submit(
            make_scripted_agent([thread_name_tool], [make_call("get_thread_name")]),
            "go",
            on_done=responses.append,
        )
        while not responses:
            root.dooneevent()
    assert responses[0]["results"] == ["MainThread"]
