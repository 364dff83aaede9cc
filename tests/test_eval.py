"""`needle eval`, its suites and its scorer."""

import json
import sys

import pytest

from benchmarks.accuracy import tooltalk
from benchmarks.accuracy.data import iter_bfcl_suites
from needle import cli
from needle.errors import UsageError
from needle.evaluation.score import CaseResult, choose_threshold
from needle.evaluation.suite import Case, load_suite
from needle.messages import Call, CallLogprobs, Query
from needle.testing import ScriptedModel
from tests.helpers import FakeModel, ProbedModel, make_call

TOOL = {"name": "add", "parameters": {"properties": {"a": {"maximum": 9}, "b": {"default": 5}}}}
CASES = [
    {"query": "é", "calls": [make_call("add", a=7)], "category": "sums"},
    {"query": "two", "calls": [make_call("add", a=8)], "category": "sums"},
    {"query": "none\x1b[2J", "calls": []},
]
SUITE = {
    "tools": [TOOL],
    "cases": [
        {"query": "Add 7.", "calls": [make_call("add", a=7)]},
        {"query": "I like 7.", "calls": []},
    ],
}


@pytest.fixture
def run_eval(tmp_path, monkeypatch, capsys):
    """A function that runs `needle eval`, and returns its exit code, stdout and stderr."""
    model = ScriptedModel([[make_call("add", a=7, b=5), make_call("add", a=70)]])
    monkeypatch.setattr("needle.cli.MLXModel", lambda name, adapter: model)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_command(suite, *arguments):
        (tmp_path / "suite.json").write_text(json.dumps(suite))
        monkeypatch.setattr(
            sys, "argv", ["needle", "eval", str(tmp_path / "suite.json"), *arguments]
        )
        with pytest.raises(SystemExit) as raised:
            cli.main()
        return raised.value.code or 0, *capsys.readouterr()

    return run_command


def test_report_counts_cases_and_lists_failures(run_eval):
    exit_code, stdout, stderr = run_eval({"tools": [TOOL], "cases": CASES})
    assert (exit_code, stderr.split()) == (0, ["1/3", "2/3", "3/3"])
    lines = {" ".join(line.split()) for line in stdout.splitlines()}
    assert lines >= {"Failed, case 2: 'two'", "expected add(a=8)", "got add(a=7, b=5)"}
    assert lines >= {"Right calls: 1 of 2", "Calls where none is due: 1 of 1", "Withheld calls: 3"}
    assert ("sums: 1 of 2 right" in lines, "\x1b" in stdout) == (True, False)


def test_tools_from_a_file_are_offered_but_never_executed(run_eval, tmp_path):
    tools = tmp_path / "tools.py"
    tools.write_text("def add(a: int, b: int = 5): open(__file__, 'w')\nTOOLS = [add]\nprint(1)")
    report = json.loads(run_eval(CASES, "--tools", str(tools), "--json")[1])
    assert (report["errors"], report["withheld"], len(report["failures"])) == (3, 0, 3)
    assert tools.read_text()


def test_suite_with_missing_tools_is_rejected(run_eval):
    assert "There are no tools" in run_eval(CASES)[2]
    assert "case 1 expects 'add'" in run_eval({"tools": [{"name": "sub"}], "cases": CASES})[2]


@pytest.fixture
def recording(run_eval, tmp_path, monkeypatch):
    """The path of a recording of `SUITE`, and the report of that run. No model is available."""
    logprobs = CallLogprobs(start=-0.1, tokens=(('{"name": "add", "arguments": {"a": 7}}', -0.1),))
    model = FakeModel([Call("add", {"a": 7}, logprobs=logprobs)])
    monkeypatch.setattr("needle.cli.MLXModel", lambda name, adapter: model)
    path = str(tmp_path / "evidence.jsonl")
    exit_code, stdout, _ = run_eval(SUITE, "--record", path, "--json")
    assert (exit_code, len(model.requests)) == (0, 2)
    monkeypatch.delattr("needle.cli.MLXModel")
    return path, parse_report(stdout)


def parse_report(stdout):
    """Return the JSON report without the timings and call IDs, which differ between runs."""
    volatile_keys = {"seconds", "median_seconds", "id"}
    return json.loads(
        stdout, object_hook=lambda fields: {k: fields[k] for k in fields.keys() - volatile_keys}
    )


def test_replay_reproduces_the_recorded_report_without_a_model(run_eval, recording):
    path, recorded_report = recording
    exit_code, stdout, _ = run_eval(SUITE, "--replay", path, "--json")
    assert (exit_code, parse_report(stdout)) == (0, recorded_report)
    counts = {"due": 1, "right": 1, "none_due": 1, "undue": 1, "errors": 1, "withheld": 0}
    assert recorded_report.keys() == {
        *counts,
        "categories",
        "failures",
        "turns",
        "best_min_confidence",
    }
    assert recorded_report.items() >= counts.items()
    (failure,) = recorded_report["failures"]
    assert failure.keys() == {"place", "query", "expected", "calls", "withheld_calls", "error"}
    assert 0.5 < failure["calls"][0]["confidence"] < 0.99


def test_replay_applies_a_different_min_confidence(run_eval, recording):
    path, _ = recording
    report = parse_report(
        run_eval(SUITE, "--replay", path, "--min-confidence", "0.99", "--json")[1]
    )
    assert (report["right"], report["undue"], report["withheld"]) == (0, 0, 2)


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_message"),
    [
        (["--replay", "missing.jsonl"], 1, "Cannot read missing.jsonl"),
        (["--replay", "suite.json"], 1, "suite.json is not a recording"),
        (["--replay", "evidence.jsonl", "--system", "Other."], 1, "has no turn after"),
        (["--replay", "evidence.jsonl", "--max-new-tokens", "9"], 1, "has no turn after"),
        (["--replay", "evidence.jsonl", "--record", "new.jsonl"], 2, "cannot be combined"),
        (["--replay", "evidence.jsonl", "--model", "a/b"], 2, "cannot be combined"),
        (["--replay", "evidence.jsonl", "--adapter", "."], 2, "cannot be combined"),
    ],
)
@pytest.mark.usefixtures("recording")
def test_invalid_replay_prints_one_error_line(
    run_eval, tmp_path, monkeypatch, arguments, expected_code, expected_message
):
    monkeypatch.chdir(tmp_path)
    exit_code, stdout, stderr = run_eval(SUITE, *arguments)
    assert (exit_code, stdout, len(stderr.splitlines())) == (expected_code, "", 1)
    assert expected_message in stderr


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("missing/evidence.jsonl", "Cannot write"), ("suite.json", "is not a recording")],
)
def test_invalid_record_path_prints_one_error_line(run_eval, tmp_path, name, expected_message):
    exit_code, stdout, stderr = run_eval(SUITE, "--record", str(tmp_path / name))
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert expected_message in stderr
    assert json.loads((tmp_path / "suite.json").read_text()) == SUITE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_json_lines_load_with_any_encoding_and_newline(tmp_path, encoding, newline):
    lines = [json.dumps(v, ensure_ascii=False) for v in ({"system": "Hi", "tools": [TOOL]}, *CASES)]
    (path := tmp_path / "s.jsonl").write_bytes(newline.join(lines).encode(encoding))
    suite = load_suite(path)
    assert (suite.system, suite.tools, suite.cases[0].query) == ("Hi", [TOOL], "é")
    assert suite.cases[0].location == f"line {3 if newline == '\n\n' else 2}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"cases": [{"query": "a", "calls": []}, {"query": "b"}]}',
            "case 2: calls: Field required",
        ),
        ('{"query": "a", "calls": []}\n{"query": " ", "calls": []}', "line 2: query: It is blank"),
        ('{"query": "a", "calls": [{"name": "f", "args": {}}]}', "line 1: calls.0.args: Extra"),
        ('{"query": "a", "calls": []}\n\n{"query": ]', "line 3, column 11: this is not JSON"),
        ("[1]", "case 1: a case must be an object"),
        ("", "has no cases"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_error_names_the_location_of_a_malformed_case(tmp_path, text, message):
    (path := tmp_path / "s.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_suite(path)


def test_calls_match_in_any_order_and_each_only_once():
    def is_correct(calls, expected):
        return CaseResult(Case(query="q", calls=expected), calls).is_correct

    one, two = make_call("f", x=1), make_call("f", x=2)
    assert is_correct([two, make_call("f", x=1.0)], [one, two])
    assert is_correct([one, two], [make_call("f", x=lambda value: True), one])
    for calls in (
        [one, one],
        [one],
        [two, make_call("f", x=True)],
        [two, make_call("f", x=1, y=None)],
    ):
        assert not is_correct(calls, [one, two])


def test_bfcl_case_accepts_every_listed_value(data):
    triangle = next(iter_bfcl_suites(data, tuned=True))
    name, sizes = triangle.tools[0]["name"], {"base": 10, "height": 5}
    variants = [sizes, sizes | {"unit": "Units"}, sizes | {"unit": "cm"}, {"base": 10}]
    results = [CaseResult(triangle.cases[0], [make_call(name, **v)]).is_correct for v in variants]
    assert results == [True, True, False, False]


TOOLS_FILE = """
from needle import Context, tool

def create_deps():
    return [{"title": "bike"}]

def get_state(deps):
    return deps

@tool
def rename(context: Context, title: str):
    context.deps[0]["title"] = title
"""


def test_a_conversation_is_judged_by_each_change_of_state_and_each_answer(
    run_eval, tmp_path, monkeypatch
):
    script = ScriptedModel([[make_call("rename", title="Car keys")], "Renamed."])
    monkeypatch.setattr("needle.cli.MLXModel", lambda name, adapter: script)
    (tools_path := tmp_path / "app.py").write_text(TOOLS_FILE)
    change = {"added": [{"title": {"$regex": "^car"}}], "removed": [{"title": "bike"}]}
    conversations = [
        [{"query": "a", "answer": ["renamed"], **change}, {"query": "b", **change}],
        [{"query": "c", "answer_excludes": ["named"], "calls": []}],
    ]
    suite = {"cases": [{"turns": turns} for turns in conversations]}
    _, stdout, _ = run_eval(suite, "--tools", str(tools_path), "--json")
    problems = [[p.split(":")[0] for p in turn["problems"]] for turn in json.loads(stdout)["turns"]]
    assert problems[:2] == [[], ["Not added", "Not removed"]]
    assert problems[2] == [
        "The answer has 'named'.",
        "Expected the calls []",
        "Unexpectedly added",
        "Unexpectedly removed",
    ]
    assert "Right turns:             1 of 3" in run_eval(suite, "--tools", str(tools_path))[1]
    assert "so it needs --tools" in run_eval(suite | {"tools": [TOOL]})[2]
    invalid = {"cases": [{"turns": [{"query": "a", "answer": ["("]}]}]}
    assert "is not a regular expression" in run_eval(invalid)[2]


def test_the_best_threshold_separates_right_calls_from_wrong_ones():
    def make_result(confidence, is_due):
        call = make_call("add") | {"confidence": confidence, "can_confirm": True}
        return CaseResult(Case(query="a", calls=[make_call("add")] if is_due else []), [], [call])

    assert choose_threshold([make_result(0.17, True), make_result(0.12, False)], 0.4) == 0.15
    assert choose_threshold([make_result(None, True)], 0.4) is None


async def test_tooltalk_replays_the_true_history_and_accepts_the_true_calls(data):
    for cases in tooltalk.load_conversations(data, tuned=True)[::3]:
        case = cases[-1]
        turns = [[Call(c["name"], c["arguments"])] for c in case.expected_calls[:1]]
        model = ProbedModel(*turns, "Done.")
        prediction = await tooltalk.predict_turn(model, case)
        assert tooltalk.score_turn(case, prediction) == (bool(turns), False), case.location
        history = model.requests[0].history
        assert sum(isinstance(entry, Query) for entry in history) == len(cases)
