"""What the loop gives the policy. The loop has already run any user code that these depend on."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple, Protocol

from needle.agent.policy.grounding import GroundingIndex, iter_source_texts
from needle.agent.policy.outbound import OutboundIndex
from needle.agent.policy.probes import MAX_TEXT_CHARACTERS
from needle.agent.policy.repeats import RepeatIndex
from needle.json_schema import JsonPath
from needle.messages import Call, GenerationRequest, Outcome, Query, Results, Status, ToolSpec

_MAX_REQUEST_QUERIES = 5


class ToolTraits(Protocol):
    """The attributes of a `Tool` that the policy reads."""

    @property
    def spec(self) -> ToolSpec: ...
    @property
    def fn(self) -> object: ...
    @property
    def sequential(self) -> bool: ...
    @property
    def read_only(self) -> bool: ...
    @property
    def repeatable(self) -> bool: ...
    @property
    def may_need_approval(self) -> bool: ...
    @property
    def is_web(self) -> bool: ...
    @property
    def url_parameter(self) -> str | None: ...
    @property
    def search_parameter(self) -> str | None: ...


class Validation(NamedTuple):
    """The result of validating a call's arguments, or an answer.

    Attributes:
        value: The validated value, if `error` is `None`.
        error_paths: Where the value is invalid.
        out_of_bounds: The arguments that have the right type, but violate a range or an enum.
        has_crashed: Whether `error` describes an unexpected exception from a validator.
        needs_approval: The result of the tool's `approval` rule.
    """

    value: Any = None
    error: str | None = None
    error_paths: Sequence[JsonPath] = ()
    out_of_bounds: Sequence[str] = ()
    has_crashed: bool = False
    needs_approval: bool = False


@dataclass
class ConversationView:
    """A conversation as it was when a turn began. Its indexes serve all calls of that turn.

    Attributes:
        tools: All tools, including any that retrieval left out of `request`.
        runs_tools: False if the calls are returned to the caller.
        approver: Whether the run has an `approve` function, and whether that can ask anybody.
        withheld_validations: By call ID, the validation of each call that this run has withheld.
    """

    request: GenerationRequest
    tools: Mapping[str, ToolTraits]
    handoff_names: Set[str] = frozenset()
    min_confidence: float = 0.0
    runs_tools: bool = True
    approver: Literal["none", "attended", "unattended"] = "none"
    withheld_validations: Mapping[str, Validation] = field(default_factory=dict)
    repeats: RepeatIndex = field(default_factory=RepeatIndex)
    outbound: OutboundIndex = field(default_factory=OutboundIndex)
    _id_indexes: dict[str, GroundingIndex] = field(default_factory=dict, init=False)

    @cached_property
    def steps(self) -> list[Results]:
        return list_steps(self.request)

    @cached_property
    def query(self) -> Query:
        return next(self._iter_runs())[0]

    @cached_property
    def previous_outcomes(self) -> list[Outcome]:
        """The outcomes of the run before this one."""
        return next((outcomes for _, outcomes in islice(self._iter_runs(), 1, None)), [])

    @cached_property
    def failed_outcomes(self) -> list[Outcome]:
        """The previous run's calls that started and raised, if their tool did not succeed later."""
        latest = {outcome.call.name: outcome for outcome in self.previous_outcomes}
        return [each for each in latest.values() if each.was_started and each.status == "error"]

    @cached_property
    def request_text(self) -> str:
        """The query, after the earlier ones that no call has served, which it may complete."""
        texts = [self.query.text]
        for query, outcomes in islice(self._iter_runs(), 1, _MAX_REQUEST_QUERIES):
            is_too_long = sum(map(len, texts)) + len(texts) + len(query.text) > MAX_TEXT_CHARACTERS
            if is_too_long or any(outcome.status == "ok" for outcome in outcomes):
                break
            texts.insert(0, query.text)
        return " ".join(texts)

    @cached_property
    def follow_up_text(self) -> str:
        """Like `request_text`, but always with the previous query, which "and in Lima?" needs."""
        if self.request_text != self.query.text:
            return self.request_text
        return " ".join(reversed([query.text for query, _ in islice(self._iter_runs(), 2)]))

    def _iter_runs(self) -> Iterator[tuple[Query, list[Outcome]]]:
        """Yield each query with its outcomes, the newest run first."""
        outcomes: list[Outcome] = []
        for entry in reversed(self.request.history):
            if isinstance(entry, Results):
                outcomes[:0] = entry.outcomes
            elif isinstance(entry, Query):
                yield entry, outcomes
                outcomes = []

    @cached_property
    def withheld_outcomes(self) -> list[Outcome]:
        return [o for step in self.steps for o in step.outcomes if o.status == "withheld"]

    @cached_property
    def low_confidence_calls(self) -> list[Call]:
        """The calls withheld for low confidence since the last successful step, newest first."""
        calls: list[Call] = []
        for step in reversed(self.steps):
            calls += [outcome.call for outcome in step.outcomes if outcome.is_low_confidence]
            if any(outcome.status == "ok" for outcome in step.outcomes):
                break
        return calls

    @cached_property
    def history_index(self) -> GroundingIndex:
        return GroundingIndex(iter_source_texts(self.request.history))

    def get_id_index(self, name: str) -> GroundingIndex:
        """Return an index of the values that results label as an ID, or as `name`."""
        if name not in self._id_indexes:
            pattern = rf'(?i)(?:ids?|{re.escape(name)})"?: *(\[[^\]]*|"[^"]*"|\S+)'
            results = iter_source_texts(self.request.history, include_queries=False)
            values = ("\n".join(re.findall(pattern, text)) for text in results)
            self._id_indexes[name] = GroundingIndex(values)
        return self._id_indexes[name]

    @cached_property
    def prompt_index(self) -> GroundingIndex:
        """The history and the system prompt."""
        return GroundingIndex([*iter_source_texts(self.request.history), self.request.system or ""])


@dataclass(slots=True)
class TurnView:
    """The turn of one call, up to that call.

    Attributes:
        refusal: The message of the user's refusal of this call.
        was_admitted: Whether this call started or asked for approval before a pause or a crash.
        is_restored: Whether this call was generated, and not rejected, before a pause or a crash.
        broken_status: The status of the first earlier call that a sequential call cannot follow.
        has_accepted_calls: Whether an earlier call is running or waits to run.
    """

    earlier_calls: Sequence[Call] = ()
    refusal: str | None = None
    was_admitted: bool = False
    is_restored: bool = False
    broken_status: Status | None = None
    has_handoff: bool = False
    has_accepted_calls: bool = False


def list_steps(request: GenerationRequest) -> list[Results]:
    """Return the results of each step since the latest query."""
    return [entry for entry in request.get_entries_since_query() if isinstance(entry, Results)]
