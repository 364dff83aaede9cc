"""Score Needle and a plain loop on conversations and on single turns, and print the tables."""

import argparse
import json
import sys
from functools import cache, partial
from pathlib import Path

import anyio

from benchmarks.accuracy import baseline, conversations, data, report, tooltalk
from benchmarks.workloads import FIXED_TIME, LARGE_MODEL, WORK_DIRECTORY
from needle import MLXModel, Needle
from needle.concurrency import map_concurrently
from needle.evaluation.recording import RecordingModel, ReplayModel
from needle.evaluation.runner import run_case

PARTS = ("conversations", "actions", "tooltalk", "bfcl")
MAX_NEW_TOKENS = 400
CONCURRENCY = 14
MODEL_SETTINGS = {"cache_bytes": 4 << 30}


def list_jobs(implementation, model, options):
    """Return lists of (location, function) pairs. Each list runs in order, to share its cache."""
    jobs, suites = [], load_suites(options)

    @cache
    def get_agent(suite_index):
        suite = suites[suite_index]
        return Needle(suite.tools, system=suite.system, model=model, clock=lambda: FIXED_TIME)

    async def predict_case(suite_index, case):
        if implementation == "needle":
            result = await run_case(get_agent(suite_index), case, MAX_NEW_TOKENS)
            return {"function_calls": result.calls, "withheld_calls": result.withheld_calls}
        suite = suites[suite_index]
        chat = baseline.PlainChat(model, suite.tools, suite.system, FIXED_TIME, MAX_NEW_TOKENS)
        text, calls = await chat.complete(case.query)
        return {"text": text, "function_calls": calls}

    if "conversations" in options.parts:
        predict = partial(conversations.predict_conversation, implementation, model)
        jobs += [
            [(case.location, partial(predict, module, suite, case))]
            for module, suite, case in conversations.iter_cases(tuned=options.tuned)
        ]
    if implementation == "needle":
        jobs += [
            [(case.location, partial(tooltalk.predict_turn, model, case)) for case in cases]
            for cases in load_tooltalk(options)
        ]
    for index, suite in enumerate(suites):
        jobs += [[(case.location, partial(predict_case, index, case))] for case in suite.cases]
    return jobs


def load_suites(options):
    suites = []
    if "actions" in options.parts:
        suites += data.list_action_suites(options.data, tuned=options.tuned)
    if "bfcl" in options.parts:
        suites += [*data.iter_bfcl_suites(options.data, tuned=options.tuned)][
            :: options.bfcl_stride
        ]
    return suites


def load_tooltalk(options):
    if "tooltalk" not in options.parts:
        return []
    return tooltalk.load_conversations(options.data, tuned=options.tuned)[
        :: options.tooltalk_stride
    ]


async def predict_all(jobs, output_path):
    """Append each prediction that `output_path` lacks, so that a run can be resumed."""
    predictions = report.load_predictions(output_path)

    async def run_job(job):
        for location, predict in job:
            if location not in predictions:
                line = json.dumps({"place": location, **await predict()})
                with output_path.open("a") as file:
                    file.write(line + "\n")
                print(output_path.stem, location, file=sys.stderr, flush=True)

    await map_concurrently(run_job, jobs, CONCURRENCY)


async def run_implementation(implementation, options, output_directory):
    if implementation == "plain":
        model = backend = baseline.create_model(options.model, **MODEL_SETTINGS)
    else:
        model = MLXModel(options.model, **MODEL_SETTINGS)
        backend = RecordingModel(model, output_directory / "evidence.jsonl")
    async with Needle([], model=model):  # Closing it unloads the model.
        jobs = list_jobs(implementation, backend, options)
        await predict_all(jobs, output_directory / f"{implementation}.jsonl")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the external data sets")
    parser.add_argument("--tuned", action="store_true", help="use the tuning split")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--bfcl-stride", type=int, default=1, help="use every nth case")
    parser.add_argument("--tooltalk-stride", type=int, default=1, help="use every nth conversation")
    parser.add_argument(
        "--sides",
        dest="implementations",
        nargs="*",
        choices=report.IMPLEMENTATIONS,
        default=report.IMPLEMENTATIONS,
    )
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--out", type=Path, default=WORK_DIRECTORY / "accuracy")
    parser.add_argument(
        "--replay", action="store_true", help="score Needle again from its recorded evidence"
    )
    return parser.parse_args()


def main():
    options = parse_arguments()
    output_directory = options.out / Path(options.model).name
    output_directory.mkdir(parents=True, exist_ok=True)
    if options.replay:
        # A replay that fails must leave the previous predictions intact.
        temporary_path = output_directory / "needle.part"
        temporary_path.unlink(missing_ok=True)
        jobs = list_jobs("needle", ReplayModel(output_directory / "evidence.jsonl"), options)
        anyio.run(predict_all, jobs, temporary_path)
        temporary_path.replace(output_directory / "needle.jsonl")
    else:
        for implementation in options.implementations:
            anyio.run(run_implementation, implementation, options, output_directory)
    tooltalk_cases = [case for cases in load_tooltalk(options) for case in cases]
    cases = [case for *_, case in conversations.iter_cases(tuned=options.tuned)]
    print(report.format_report(cases, tooltalk_cases, load_suites(options), output_directory))


if __name__ == "__main__":
    main()
