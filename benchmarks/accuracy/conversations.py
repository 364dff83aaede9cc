"""The conversation suites of the three apps, on Needle or on the plain loop."""

from functools import partial
from pathlib import Path

from benchmarks.accuracy import baseline
from benchmarks.accuracy.apps import organizer, restaurant, shop
from needle import Needle
from needle.cli.toolfile import list_tools
from needle.dialects.base import serialize_tool
from needle.evaluation.conversations import App, judge_conversation, run_conversation
from needle.evaluation.suite import load_suite

MAX_NEW_TOKENS = 160


def iter_cases(*, tuned):
    """Yield each conversation with its app's module and its suite."""
    for module in organizer, shop, restaurant:
        path = Path(module.__file__).with_suffix(".tuning.json" if tuned else ".held_out.json")
        suite = load_suite(path)
        for case in suite.conversations:
            case.location = f"{path.stem} {case.location}"
            yield module, suite, case


async def predict_conversation(implementation, model, module, suite, case):
    """Return the transcript, with the problems of each turn."""
    tools, app = list_tools(module), App.from_module(module)
    if implementation == "plain":
        schemas = [serialize_tool(tool.spec)["function"] for tool in tools]
        chat = baseline.PlainChat(model, schemas, suite.system, suite.now, MAX_NEW_TOKENS)
        deps = module.create_deps()
        respond = partial(chat.run, functions={tool.name: tool for tool in tools}, deps=deps)
        results = await judge_conversation(case, respond, app, deps, {})
    else:
        agent = Needle(tools, system=suite.system, model=model, clock=lambda: suite.now)
        results = await run_conversation(agent, app, case, MAX_NEW_TOKENS)
    keys = "text", "calls", "withheld_calls"
    turns = [
        {"query": each.turn.query, "problems": each.problems} | {k: each.response[k] for k in keys}
        for each in results
    ]
    return {"turns": turns}
