"""The figures of the accuracy benchmark, from its saved predictions."""

import json
from collections import defaultdict

import numpy as np

from benchmarks.accuracy import tooltalk
from benchmarks.accuracy.data import CATEGORIES
from benchmarks.report import format_table
from needle.evaluation.runner import get_parameter_defaults
from needle.evaluation.score import CaseResult, Score, count_errors

IMPLEMENTATIONS = ("plain", "needle")


def load_predictions(path):
    """Return the saved predictions by the location of their case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {prediction["place"]: prediction for prediction in map(json.loads, lines)}


def load_results(suites, path):
    """Return the saved results, grouped by action suite or by BFCL category."""
    predictions, groups = load_predictions(path), defaultdict(list)
    for suite in suites:
        defaults = get_parameter_defaults({t["name"]: t["parameters"] for t in suite.tools})
        for case in suite.cases:
            if prediction := predictions.get(case.location):
                calls, withheld = prediction["function_calls"], prediction.get("withheld_calls", [])
                name = case.category if len(suite.cases) == 1 else case.location.split()[0]
                groups[name].append(CaseResult(case, calls, withheld, defaults=defaults))
    return groups


def label_calls(results):
    """Return arrays of each call's confidence and correctness, including withheld calls."""
    confidences, labels = [], []
    for result in results:
        calls = [*result.calls, *result.withheld_calls]
        confidences += [call["confidence"] for call in calls]
        labels += result.match_calls(calls)
    return np.array(confidences), np.array(labels, dtype=bool)


def compute_auroc(confidences, labels):
    positives, negatives = confidences[labels][:, None], confidences[~labels]
    return np.where(positives == negatives, 0.5, positives > negatives).mean()


def format_scores(baseline_results, needle_results, groups_by_title):
    rows = []
    for title, names in groups_by_title.items():
        baseline, needle = (
            Score.from_results([result for name in names for result in groups[name]])
            for groups in (baseline_results, needle_results)
        )
        comparisons = [
            f"{getattr(baseline, field)} → {getattr(needle, field)}"
            for field in ("correct_positive_count", "false_positive_count", "error_count")
        ]
        case_counts = needle.positive_count, needle.negative_count
        rows.append([title, *case_counts, *comparisons, needle.withheld_call_count])
    header = ["Cases", "Calls due", "None due", "Right", "Undue", "Errors", "Withheld calls"]
    return format_table(header, rows)


def format_report(conversations, tooltalk_cases, suites, output_directory):
    """Return the figures of each part that has predictions."""
    lines, paths = [], [output_directory / f"{name}.jsonl" for name in IMPLEMENTATIONS]
    for path in paths:
        predictions = load_predictions(path)
        transcripts = [predictions[c.location] for c in conversations if c.location in predictions]
        if turns := [turn for transcript in transcripts for turn in transcript["turns"]]:
            correct_count = sum(not turn["problems"] for turn in turns)
            lines.append(f"Conversations, {path.stem}: {correct_count} of {len(turns)} turns right")
    lines += format_tooltalk(tooltalk_cases, load_predictions(paths[1]))
    baseline_results, needle_results = (load_results(suites, path) for path in paths)
    if names := [*needle_results]:
        groups_by_title = {name: [name] for name in names}
        groups_by_title["BFCL"] = [name for name in names if name in CATEGORIES]
        lines += ["", format_scores(baseline_results, needle_results, groups_by_title), ""]
        results = [result for name in names for result in needle_results[name]]
        confidences, labels = label_calls(results)
        issued_count = sum(sum(result.match_calls(result.calls)) for result in results)
        lines.append(f"Right calls withheld: {labels.sum() - issued_count} of {labels.sum()}")
        error_counts = {step / 10: count_errors(results, step / 10) for step in range(9)}
        lines.append(f"Errors by min_confidence: {error_counts}")
        if labels.any() and not labels.all():  # Otherwise the AUROC is undefined.
            lines.append(f"AUROC {compute_auroc(confidences, labels):.3f} over {len(labels)} calls")
    return "\n".join(lines)


def format_tooltalk(cases, predictions):
    cases = [case for case in cases if case.location in predictions]
    scores = [tooltalk.score_turn(case, predictions[case.location]) for case in cases]
    if not cases:
        return []
    correct_count, wrong_action_count = map(sum, zip(*scores, strict=True))
    due_count = sum(bool(case.expected_calls) for case in cases)
    return [
        f"ToolTalk: a right first call in {correct_count} of {due_count} turns, "
        f"and a wrong action in {wrong_action_count} of {len(cases)}"
    ]
