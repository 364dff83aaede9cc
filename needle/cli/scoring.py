"""The report of `needle eval`, as JSON and as text."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from rich.console import Console
from rich.progress import Progress

from needle import Needle
from needle.agent.agent import MIN_CONFIDENCE
from needle.cli.display import escape_control_characters, format_call, load_with_progress
from needle.concurrency import map_concurrently
from needle.errors import UsageError
from needle.evaluation.conversations import App, TurnResult, run_conversation
from needle.evaluation.runner import run_case
from needle.evaluation.score import CaseResult, Score, choose_threshold
from needle.evaluation.suite import Case, ConversationCase, Suite
from needle.rendering import to_jsonable


async def build_report(
    agent: Needle, app: App, suite: Suite, max_new_tokens: int, concurrency: int
) -> dict[str, Any]:
    """Run the suite while showing progress, and return the report that `--json` prints."""
    _require_runnable(agent, app, suite)
    console, cases = Console(stderr=True), [*suite.conversations, *suite.cases]
    await load_with_progress(agent)
    start_time = time.perf_counter()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Scoring", total=len(cases))

        async def run_with_progress(case: Any) -> Sequence[CaseResult | TurnResult]:
            results: Sequence[CaseResult | TurnResult]
            if isinstance(case, ConversationCase):
                results = await run_conversation(agent, app, case, max_new_tokens)
            else:
                results = [await run_case(agent, case, max_new_tokens)]
            progress.advance(task)
            if not console.is_terminal:
                console.out(f"{progress.tasks[0].completed}/{len(cases)}", highlight=False)
            return results

        groups = await map_concurrently(run_with_progress, cases, concurrency)
    all_results = [result for group in groups for result in group]
    results = [result for result in all_results if isinstance(result, CaseResult)]
    results_by_category = defaultdict(list)
    for result in results:
        results_by_category[result.case.category].append(result)
    return {
        **_serialize_score(results),
        "seconds": time.perf_counter() - start_time,
        "median_seconds": median(result.seconds for result in all_results),
        "categories": {
            name: _serialize_score(group) for name, group in results_by_category.items() if name
        },
        "failures": [_serialize_failure(result) for result in results if not result.is_correct],
        "best_min_confidence": choose_threshold(results, MIN_CONFIDENCE),
        "turns": [_serialize_turn(each) for each in all_results if isinstance(each, TurnResult)],
    }


def _require_runnable(agent: Needle, app: App, suite: Suite) -> None:
    if not agent.tools:
        raise UsageError('There are no tools. Give --tools, or list schemas under "tools".')
    expected_calls = [(case, case.calls) for case in suite.cases] + [
        (case, turn.calls or []) for case in suite.conversations for turn in case.turns
    ]
    case: Case | ConversationCase
    for case, calls in expected_calls:
        for call in calls:
            if call.name not in agent.tools:
                raise UsageError(
                    f"The suite's {case.location} expects {call.name!r}, which is not a tool."
                )
    for case in suite.conversations:
        if not any(tool.fn for tool in agent.tools.values()):
            raise UsageError(f"The suite's {case.location} runs its tools, so it needs --tools.")
        if not app.get_state and any(turn.added or turn.removed for turn in case.turns):
            raise UsageError(
                f"The suite's {case.location} has added or removed rows, so the tools file has "
                "to define get_state(deps)."
            )


def _serialize_score(results: Sequence[CaseResult]) -> dict[str, int]:
    score = Score.from_results(results)
    return {
        "due": score.positive_count,
        "right": score.correct_positive_count,
        "none_due": score.negative_count,
        "undue": score.false_positive_count,
        "errors": score.error_count,
        "withheld": score.withheld_call_count,
    }


def _serialize_failure(result: CaseResult) -> dict[str, Any]:
    return {
        "place": result.case.location,
        "query": result.case.query,
        "expected": to_jsonable(result.case.calls),
        "calls": result.calls,
        "withheld_calls": result.withheld_calls,
        "error": result.error,
    }


def _serialize_turn(result: TurnResult) -> dict[str, Any]:
    response: Mapping[str, Any] = result.response or {}
    return {
        "place": result.location,
        "query": result.turn.query,
        "text": response.get("text", ""),
        "calls": response.get("calls", []),
        "withheld_calls": response.get("withheld_calls", []),
        "problems": result.problems,
    }


def format_report(report: Mapping[str, Any]) -> str:
    lines = []
    for failure in report["failures"]:
        lines += [
            f"Failed, {failure['place']}: {failure['query'][:200]!r}",
            f"  expected  {_format_calls(failure['expected'])}",
            f"  got       {failure['error'] or _format_calls(failure['calls'])}",
            *_format_withheld_calls(failure),
        ]
    turns = report["turns"]
    for turn in (failed_turns := [turn for turn in turns if turn["problems"]]):
        lines += [
            f"Failed, {turn['place']}: {turn['query'][:200]!r}",
            f"  calls     {_format_calls(turn['calls'])}",
            *_format_withheld_calls(turn),
            f"  answer    {turn['text'][:500]!r}",
            *(f"  problem   {problem}" for problem in turn["problems"]),
        ]
    if lines:
        lines.append("")
    for name, counts in report["categories"].items():
        total = counts["due"] + counts["none_due"]
        lines.append(f"{name}: {total - counts['errors']} of {total} right")
    if turns:
        lines.append(f"Right turns:             {len(turns) - len(failed_turns)} of {len(turns)}")
    if report["due"] or report["none_due"]:
        lines += [
            f"Right calls:             {report['right']} of {report['due']}",
            f"Calls where none is due: {report['undue']} of {report['none_due']}",
            f"Withheld calls:          {report['withheld']}",
        ]
    if (threshold := report["best_min_confidence"]) is not None:
        lines.append(f"Best --min-confidence:   {threshold}")
    lines.append(
        f"Time:                    {report['seconds']:.1f} s, "
        f"and a median of {report['median_seconds']:.2f} s for a query"
    )
    return escape_control_characters("\n".join(lines))


def _format_calls(calls: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(map(format_call, calls)) or "no call"


def _format_withheld_calls(entry: Mapping[str, Any]) -> list[str]:
    return [f"  withheld  {format_call(c)}: {c['explanation']}" for c in entry["withheld_calls"]]
